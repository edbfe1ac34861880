// The numbers in a PGM file.

import { checkSize, numbers, text } from "./numbers.js";

const NUMBER = String.raw`(?:\s|#[^\n]*\n)+(\d+)`;
const HEADER = new RegExp(String.raw`^P([25])${NUMBER.repeat(3)}\s`);

/** A map as in numbers.js, or null for any other kind of file. */
export function readPgm(buffer) {
  const header = text(buffer, 0, 4096).match(HEADER);
  if (!header) return null;
  const [kind, width, height, most] = header.slice(1).map(Number);
  checkSize(width, height);
  const [type, size] = most > 255 ? ["u2", 2] : ["u1", 1];
  const body = new Uint8Array(buffer, header[0].length);
  const values =
    kind === 5
      ? numbers(body.subarray(0, width * height * size), type, false)
      : Float32Array.from(new TextDecoder().decode(body).match(/\d+/g));
  return { width, height, channels: 1, type, values };
}
