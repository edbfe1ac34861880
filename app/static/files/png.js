// The numbers in a grey or palette PNG. A canvas would cut depth to 8 bits, and lose palette ids.

import { inflate } from "./compression.js";
import { checkSize, numbers, packed, text } from "./numbers.js";

const SIGNATURE = 0x89504e47;
const [GREY, PALETTE] = [0, 3];

/** A map as in numbers.js, or null for any other kind of file. */
export async function readPng(buffer) {
  const view = new DataView(buffer);
  if (view.getUint32(0) !== SIGNATURE) return null;
  const [width, height] = [view.getUint32(16), view.getUint32(20)];
  const [bits, kind, , , interlaced] = new Uint8Array(buffer, 24, 5);
  if (![GREY, PALETTE].includes(kind) || interlaced) return null;
  checkSize(width, height);

  const parts = [];
  let palette;
  for (let at = 8, type; type !== "IEND"; at += 12 + view.getUint32(at)) {
    type = text(buffer, at + 4, 4);
    const data = new Uint8Array(buffer, at + 8, view.getUint32(at));
    if (type === "eXIf") return null; // the server may turn it
    if (type === "IDAT") parts.push(data);
    if (type === "PLTE") {
      const entry = (_, index) => packed(data.subarray(3 * index));
      palette = Array.from({ length: data.length / 3 }, entry);
    }
  }
  const stride = Math.ceil((width * bits) / 8);
  const bytes = unfiltered(await inflate(parts), height, stride, Math.ceil(bits / 8));
  const type = bits === 16 ? "u2" : "u1";
  const values = bits < 8 ? unpacked(bytes, width, stride, bits) : numbers(bytes, type, false);
  return { width, height, channels: 1, type, values, palette };
}

/** Pixels of 1, 2 or 4 bits, a byte each. */
function unpacked(bytes, width, stride, bits) {
  return new Uint8Array((width * bytes.length) / stride).map((_, at) => {
    const bit = (at % width) * bits;
    const byte = bytes[Math.floor(at / width) * stride + (bit >> 3)];
    return (byte >> (8 - bits - (bit % 8))) & ((1 << bits) - 1);
  });
}

/** Each row names a guess from the pixels to the left and above, and holds the differences. */
function unfiltered(rows, height, stride, step) {
  const bytes = new Uint8Array(height * stride);
  for (let y = 0, from = 0, at = 0; y < height; y++) {
    const guess = GUESSES[rows[from++]];
    for (let x = 0; x < stride; x++, at++) {
      const left = x < step ? 0 : bytes[at - step];
      const up = y ? bytes[at - stride] : 0;
      const corner = y && x >= step ? bytes[at - stride - step] : 0;
      bytes[at] = rows[from++] + guess(left, up, corner);
    }
  }
  return bytes;
}

const GUESSES = [() => 0, (left) => left, (_, up) => up, (left, up) => (left + up) >> 1, paeth];

function paeth(left, up, corner) {
  const offLeft = Math.abs(up - corner);
  const offUp = Math.abs(left - corner);
  const offCorner = Math.abs(left + up - 2 * corner);
  if (offLeft <= offUp && offLeft <= offCorner) return left;
  return offUp <= offCorner ? up : corner;
}
