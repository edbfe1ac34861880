// NumPy's .npy and .npz files.

import { inflate } from "./compression.js";
import { MAP_NAME, checkSize, numbers, text } from "./numbers.js";

const MAGIC = "\x93NUMPY";
const HEADER_AT = 10;

/** A map as in numbers.js, or null for any other kind of file. */
export function readNpy(buffer) {
  if (text(buffer, 0, MAGIC.length) !== MAGIC) return null;
  const view = new DataView(buffer);
  const old = view.getUint8(MAGIC.length) === 1;
  const start = old ? HEADER_AT + view.getUint16(8, true) : 12 + view.getUint32(8, true);
  const header = text(buffer, 0, start);
  const [, order, type] = header.match(/'descr': *'(.)(\w+)'/);
  const shape = header.match(/'shape': *\((.*?)\)/)[1].match(/\d+/g).map(Number);
  while (shape.length > 2 && shape.at(-1) === 1) shape.pop();
  while (shape.length > 2 && shape[0] === 1) shape.shift();
  const [height, width, channels = 1] = shape;
  checkSize(width, height);
  const bytes = new Uint8Array(buffer, start, width * height * channels * type.slice(1));
  const stored = numbers(bytes, type, order !== ">");
  const byColumn = (_, at) => stored[(at % width) * height + Math.floor(at / width)];
  const values = /'fortran_order': *True/.test(header) ? stored.map(byColumn) : stored;
  return { width, height, channels, type, values };
}

/** The archive's only array, or else the one that is named like a map. */
export async function readNpz(buffer) {
  if (text(buffer, 0, 4) !== "PK\x03\x04") return null;
  const members = [...membersOf(buffer)];
  const named = members.filter(({ name }) => MAP_NAME.test(name.replace(/\.npy$/, "")));
  const found = members.length === 1 ? members : named;
  if (found.length !== 1) return null;
  const [{ data, deflated }] = found;
  return readNpy((deflated ? await inflate([data], "deflate-raw") : data.slice()).buffer);
}

/** The entries of a ZIP file's directory, which the file's last 22 bytes locate. */
function* membersOf(buffer) {
  const view = new DataView(buffer);
  const short = (at) => view.getUint16(at, true);
  const long = (at) => view.getUint32(at, true);
  const end = buffer.byteLength - 22;
  for (let left = short(end + 10), at = long(end + 16); left; left--) {
    const header = long(at + 42);
    const start = header + 30 + short(header + 26) + short(header + 28);
    const data = new Uint8Array(buffer, start, long(at + 20));
    yield { name: text(buffer, at + 46, short(at + 28)), data, deflated: short(at + 10) !== 0 };
    at += 46 + short(at + 28) + short(at + 30) + short(at + 32);
  }
}

/** A map of class ids as a file. */
export function npyFile({ width, height, values }, name) {
  const fields = `{'descr': '|u1', 'fortran_order': False, 'shape': (${height}, ${width})}`;
  const header = `${fields.padEnd(127 - HEADER_AT)}\n`;
  const head = `${MAGIC}\x01\0${String.fromCharCode(header.length)}\0${header}`;
  return new File([Uint8Array.from(head, (letter) => letter.charCodeAt()), values], name);
}
