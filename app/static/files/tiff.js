// The numbers in a TIFF of one band, which most browsers cannot open.

import { expandLzw, expandPackBits, inflate } from "./compression.js";
import { checkSize, numbers, packed, text } from "./numbers.js";

const TAGS = {
  256: "width",
  257: "height",
  258: "bits",
  259: "compression",
  273: "offsets",
  274: "orientation",
  277: "bands",
  278: "blockHeight",
  279: "lengths",
  317: "predictor",
  320: "colours",
  322: "blockWidth",
  323: "blockHeight",
  324: "offsets",
  325: "lengths",
  339: "format",
};
const EXPANDERS = {
  1: (bytes) => bytes.slice(),
  5: expandLzw,
  8: (bytes) => inflate([bytes]),
  32773: expandPackBits,
  32946: (bytes) => inflate([bytes]),
};
const [DIFFERENCES, FLOAT_DIFFERENCES] = [2, 3];
const SHORT = 3;

/** A map as in numbers.js, or null for any other kind of file. */
export async function readTiff(buffer) {
  const little = text(buffer, 0, 4) === "II*\0";
  if (!little && text(buffer, 0, 4) !== "MM\0*") return null;
  const { offsets, lengths, colours, ...tags } = tagsOf(new DataView(buffer), little);
  const first = Object.fromEntries(Object.entries(tags).map(([name, [value]]) => [name, value]));
  const { width, height, bits, blockWidth = width, blockHeight = height, predictor } = first;
  const { bands = 1, orientation = 1, compression = 1, format = 1 } = first;
  const expand = EXPANDERS[compression];
  if (bands !== 1 || orientation !== 1 || bits % 8 !== 0 || !expand) return null;
  checkSize(width, height);

  const size = bits / 8;
  const type = `${"uif"[format - 1]}${size}`;
  const stride = blockWidth * size;
  const across = Math.ceil(width / blockWidth);
  const bytes = new Uint8Array(width * height * size);
  for (const [index, offset] of offsets.entries()) {
    const [left, top] = [(index % across) * blockWidth, Math.floor(index / across) * blockHeight];
    const stored = new Uint8Array(buffer, offset, lengths[index]);
    const block = await expand(stored, stride * Math.min(blockHeight, height));
    for (let y = 0; y < Math.min(blockHeight, height - top); y++) {
      const row = block.subarray(y * stride, (y + 1) * stride);
      if (predictor === DIFFERENCES) addUp(row, size, little);
      if (predictor === FLOAT_DIFFERENCES) addUpFloats(row, size, little);
      bytes.set(row.subarray(0, (width - left) * size), ((top + y) * width + left) * size);
    }
  }
  const palette = colours && paletteOf(colours);
  return { width, height, channels: 1, type, values: numbers(bytes, type, little), palette };
}

/** The first image's tags by name, each as a list of numbers. */
function tagsOf(view, little) {
  const short = (at) => view.getUint16(at, little);
  const long = (at) => view.getUint32(at, little);
  const tags = {};
  for (let left = short(long(4)), at = long(4) + 2; left; left--, at += 12) {
    const name = TAGS[short(at)];
    if (!name) continue;
    const [read, size] = short(at + 2) === SHORT ? [short, 2] : [long, 4];
    const length = long(at + 4);
    const start = length * size > 4 ? long(at + 8) : at + 8;
    tags[name] = Array.from({ length }, (_, index) => read(start + index * size));
  }
  return tags;
}

/** Each integer is stored as its difference from the one on its left. */
function addUp(row, size, little) {
  for (let pixel = size; pixel < row.length; pixel += size) {
    for (let place = 0, sum = 0; place < size; place++) {
      const at = pixel + (little ? place : size - 1 - place);
      row[at] = sum = row[at] + row[at - size] + (sum >> 8);
    }
  }
}

/** Floats are split into a run for each byte, highest first, and stored as differences. */
function addUpFloats(row, size, little) {
  addUp(row, 1, little);
  const count = row.length / size;
  const runOf = (place) => (little ? size - 1 - place : place);
  row.set(row.map((_, at) => row[runOf(at % size) * count + Math.floor(at / size)]));
}

/** The tag lists all reds, then all greens, then all blues, in 16 bits. */
function paletteOf(colours) {
  const length = colours.length / 3;
  const levels = (index) => [0, 1, 2].map((band) => colours[band * length + index] >> 8);
  return Array.from({ length }, (_, index) => packed(levels(index)));
}
