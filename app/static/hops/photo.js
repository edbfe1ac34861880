// A photo that the page can show and cut. Places in it are in pixels of the upright upload.

import { events, send } from "../api.js";
import { draw, element } from "../dom.js";
import { browserPicture, serverPicture } from "../files/pictures.js";

export class Photo {
  /** `size` is the upload's, which may be larger than the image. It is null if it is not known. */
  constructor(image, size) {
    this.image = image;
    this.size = size;
  }

  static async read(file, model, signal) {
    const image = await browserPicture(file);
    if (image) return new Photo(image, [image.width, image.height]);
    const picture = await serverPicture(file, model, "jpeg", signal);
    return new Photo(picture, await uprightSize(file, model, signal));
  }

  get #scale() {
    return this.image.width / this.size[0];
  }

  /** The part within [x, y, width, height]. */
  part(box) {
    return draw(element("canvas"), this.image, box.map((length) => length * this.#scale));
  }

  /** The square with these corners, upright. Past its edges it is mirrored, as by the server. */
  square(corners, side) {
    const { image } = this;
    const [[x, y], [rightX, rightY]] = corners.map((xy) => xy.map((each) => each * this.#scale));
    const canvas = element("canvas", { width: side, height: side });
    const context = canvas.getContext("2d");
    const [cos, sin] = [(rightX - x) / side, (rightY - y) / side];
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
}

/** A stream of full frames starts with the upload's size, and is closed before the first frame. */
async function uprightSize(file, model, signal) {
  const query = { model, crop: "none", output: "full", size: 32, hops: 1, encoding: "jpeg" };
  const started = new AbortController();
  const either = AbortSignal.any([signal, started.signal]);
  try {
    const response = await send({ path: "translate", query, file }, either);
    const { value: start } = await events(response, either).next();
    return [start.width, start.height];
  } catch (error) {
    if (![413, 422].includes(error.status)) throw error;
    return null;
  } finally {
    started.abort();
  }
}
