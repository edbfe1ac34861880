// The numbers in an OpenEXR file of scan lines, uncompressed or zipped as renderers save them.

import { inflate } from "./compression.js";
import { MAP_NAME, checkSize, numbers, text } from "./numbers.js";

const TYPES = ["u4", "f2", "f4"];
/** The lines in a block, by compression: none, ZIPS and ZIP. */
const LINES = { 0: 1, 2: 1, 3: 16 };

/** A map as in numbers.js, or null for any other kind of file. */
export async function readExr(buffer) {
  if (text(buffer, 0, 4) !== "v/1\x01") return null;
  const view = new DataView(buffer);
  const int = (at) => view.getInt32(at, true);
  const word = (at) => text(buffer, at, 256).split("\0")[0];

  const places = new Map();
  let table = 8;
  for (let name; (name = word(table++)); ) {
    table += name.length;
    table += word(table).length + 1;
    places.set(name, table + 4);
    table += 4 + view.getUint32(table, true);
  }
  const lines = LINES[view.getUint8(places.get("compression"))];
  if (!lines || places.has("tiles")) return null;
  const [left, top, right, bottom] = [0, 4, 8, 12].map((at) => int(places.get("dataWindow") + at));
  const [width, height] = [right - left + 1, bottom - top + 1];
  checkSize(width, height);

  // A line holds all of one channel, then all of the next.
  const channels = [];
  let stride = 0;
  for (let at = places.get("channels"), name; (name = word(at)); at += name.length + 17) {
    const type = TYPES[int(at + name.length + 1)];
    channels.push({ name, type, start: stride, end: (stride += width * type[1]) });
  }
  const { type, start, end } =
    channels.find(({ name }) => MAP_NAME.test(name)) ?? channels.find(({ name }) => name !== "A");

  const values = new Float32Array(width * height);
  for (let block = 0; block * lines < height; block++) {
    const at = int(table + 8 * block);
    const first = int(at) - top;
    const count = Math.min(lines, height - first);
    const stored = new Uint8Array(buffer, at + 8, int(at + 4));
    const bytes = stored.length < count * stride ? await unzipped(stored) : stored;
    for (let y = 0; y < count; y++) {
      const line = bytes.subarray(y * stride + start, y * stride + end);
      values.set(numbers(line, type, true), (first + y) * width);
    }
  }
  return { width, height, channels: 1, type, values };
}

/** What was deflated is the even bytes and then the odd ones, as differences. */
async function unzipped(stored) {
  const bytes = await inflate([stored]);
  for (let at = 1; at < bytes.length; at++) bytes[at] += bytes[at - 1] - 128;
  const half = Math.ceil(bytes.length / 2);
  return bytes.map((_, at) => bytes[(at % 2) * half + (at >> 1)]);
}
