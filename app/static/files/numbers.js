// What the readers of maps share. A map is { width, height, channels, type, values }, row by row.
// `type` is NumPy's code for the numbers in the file, such as "u2". A map of palette indices also
// has its `palette`, as packed colours. A reader throws if its file is damaged.

/** The server's own limit, which keeps a huge file from being unpacked here first. */
const MAX_PIXELS = 25e6;
const GETTERS = {
  i1: "getInt8",
  u2: "getUint16",
  i2: "getInt16",
  u4: "getUint32",
  i4: "getInt32",
  u8: "getBigUint64",
  i8: "getBigInt64",
  f2: "getFloat16",
  f4: "getFloat32",
  f8: "getFloat64",
};

/** What a map is called in a file that holds several, as the server has it. */
export const MAP_NAME = /^(.*\.)?(z|depths?|depth_?map|labels?|seg|segmentation|semantic)$/i;

export function checkSize(width, height) {
  if (!(width > 0 && height > 0 && width * height <= MAX_PIXELS)) {
    throw new RangeError(`a map of ${width}×${height} cannot be shown`);
  }
}

export const text = (buffer, from, length) =>
  String.fromCharCode(...new Uint8Array(buffer.slice(from, from + length)));

export const packed = ([red, green, blue]) => (red << 16) | (green << 8) | blue;

/** The bytes as numbers of a type. Wide ones become floats, which is exact enough to show. */
export function numbers(bytes, type, littleEndian) {
  if (type === "u1" || type === "b1") return bytes;
  const size = Number(type.slice(1));
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const get = view[GETTERS[type]].bind(view);
  const values = new Float32Array(bytes.length / size);
  for (let at = 0; at < values.length; at++) values[at] = Number(get(at * size, littleEndian));
  return values;
}
