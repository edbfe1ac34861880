// The numbers in a file of any format that the page can read.

import { readExr } from "./exr.js";
import { readNpy, readNpz } from "./npy.js";
import { readPgm } from "./pgm.js";
import { readPng } from "./png.js";
import { readTiff } from "./tiff.js";

/** A map of one channel, or null. A damaged file is left to the server, which names the damage. */
export async function readMap(file) {
  try {
    const buffer = await file.arrayBuffer();
    for (const read of [readPng, readTiff, readNpy, readNpz, readPgm, readExr]) {
      const map = await read(buffer);
      if (map) return map.channels === 1 ? map : null;
    }
    return null;
  } catch {
    return null;
  }
}
