// An upload as an upright bitmap, from the browser or else from the server, which reads more.

import { send } from "../api.js";
import { text } from "./numbers.js";

/** Null if the browser cannot open the file, or might not turn it as the server does. */
export async function browserPicture(file, options) {
  const head = text(await file.slice(8, 21).arrayBuffer(), 0, 13);
  const isWebpWithExif = head.startsWith("WEBPVP8X") && head.charCodeAt(12) & 0x08;
  return isWebpWithExif ? null : createImageBitmap(file, options).catch(() => null);
}

/** The whole picture, scaled down if it is large. `model` is any GANHopper model. */
export async function serverPicture(file, model, encoding, signal) {
  const query = { model, encoding, crop: "none" };
  try {
    return await framed({ query: { ...query, output: "full", size: 32 }, file }, signal);
  } catch (error) {
    if (![413, 422].includes(error.status)) throw error;
    return framed({ query: { ...query, size: 256 }, file }, signal);
  }
}

/** The input as the server frames it for this request, with which a strip begins. */
export async function framed({ query: asked, file }, signal) {
  const query = { ...asked, hops: 1, format: "strip" };
  const response = await send({ path: "translate", query, file }, signal);
  const strip = await createImageBitmap(await response.blob());
  return createImageBitmap(strip, 0, 0, strip.width / 2, strip.height);
}
