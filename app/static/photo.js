// An upload as upright pixels that the page can show.

import { send } from "./api.js";
import { element } from "./dom.js";

const SQUARE = 512;

/** Gives { image, croppable }. An image that is croppable has the upload's own size. */
export async function readPhoto(file, model, signal) {
  const image = (await isWebpWithExif(file)) ? null : await createImageBitmap(file).catch(() => {});
  if (image) return { image, croppable: true };

  // The server reads more formats than a browser.
  const whole = (options) => framed({ query: { model, crop: "none", ...options }, file }, signal);
  try {
    return { image: await whole({ output: "full", size: 32 }), croppable: true };
  } catch (error) {
    if (![413, 422].includes(error.status)) throw error;
    return { image: await whole({ size: 256 }), croppable: false };
  }
}

/** The input as the server frames it for this request, with which a strip begins. */
export async function framed({ query: asked, file }, signal) {
  const query = { ...asked, hops: 1, format: "strip", encoding: "jpeg" };
  const response = await send({ path: "translate", query, file }, signal);
  const strip = await createImageBitmap(await response.blob());
  const image = await createImageBitmap(strip, 0, 0, strip.width / 2, strip.height);
  signal.throwIfAborted();
  return image;
}

/** The square with these corners, upright. Past its edges the image is mirrored, as by the server. */
export function cutSquare(image, [[x, y], [rightX, rightY]]) {
  const canvas = element("canvas", { width: SQUARE, height: SQUARE });
  const context = canvas.getContext("2d");
  const [cos, sin] = [(rightX - x) / SQUARE, (rightY - y) / SQUARE];
  const toSquare = new DOMMatrix([cos, sin, -sin, cos, x, y]).inverse();
  const tiles = (length) => [[-1, 0], [-1, 2 * length], [1, 0]];
  context.imageSmoothingQuality = "high";
  for (const [across, left] of tiles(image.width)) {
    for (const [down, top] of tiles(image.height)) {
      context.setTransform(toSquare.translate(left, top).scale(across, down));
      context.drawImage(image, 0, 0);
    }
  }
  return canvas;
}

/** Browsers differ on whether to turn such a file, and the server does. */
async function isWebpWithExif(file) {
  const head = new Uint8Array(await file.slice(8, 21).arrayBuffer());
  return String.fromCharCode(...head).startsWith("WEBPVP8X") && Boolean(head[12] & 0x08);
}
