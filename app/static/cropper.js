// A box over the photo, as [x, y, width, height] in the photo's upright pixels.

import { ARROWS, clamp, draw, onDrag, percent, pointIn, styled } from "./dom.js";

const KEY_STEP = 0.025;
const LEAST = 0.05;

export class Cropper {
  #root;
  #photo;
  #size;
  #box;
  #finds = false;
  /** Whether the user has left the crop to the model. */
  #untouched = true;

  /** `changed` is told whether more changes are likely to follow at once. */
  constructor(root, changed) {
    this.#root = root;
    this.#photo = root.querySelector(".photo");
    onDrag(this.#photo, (press) => {
      const before = String(this.#box);
      return { move: this.#mover(press), end: () => String(this.#box) !== before && changed() };
    });
    root.querySelector(".box").onkeydown = (event) => {
      if (!ARROWS[event.key]) return;
      event.preventDefault();
      this.#nudge(ARROWS[event.key], event.shiftKey);
      changed(true);
    };
    root.querySelector(".uncrop").onclick = () => {
      this.#set([0, 0, ...this.#size]);
      changed();
    };
    root.querySelector(".find").onclick = () => {
      this.#reset();
      changed();
    };
  }

  /** Whether the model has a finder. */
  set finds(finds) {
    this.#finds = finds;
    this.#root.querySelector(".find").hidden = !finds;
    if (this.#size && this.#untouched) this.#reset();
  }

  /** Whether the model is to find the subject. */
  get auto() {
    return this.#finds && this.#untouched;
  }

  /** The user's own box, if there is one. */
  get crop() {
    return this.#root.hidden || this.#untouched || !this.#partial ? null : this.#box;
  }

  get #partial() {
    return String(this.#box.slice(2)) !== String(this.#size);
  }

  /** Shows where the model found the subject. The box is the user's once they move it. */
  found(box) {
    if (!this.#root.hidden && this.auto) this.#set(box, true);
  }

  show(image) {
    this.#size = [image.width, image.height];
    draw(this.#photo.querySelector("canvas"), image);
    styled(this.#photo, { aspect: image.width / image.height });
    this.#root.hidden = false;
    this.#reset();
  }

  #reset() {
    this.#set([0, 0, ...this.#size], true);
  }

  hide() {
    this.#root.hidden = true;
    this.#untouched = true;
  }

  /** A press on a corner resizes the box, one inside moves it, and any other draws a new one. */
  #mover(press) {
    const inPixels = (point) => point.map((share, axis) => share * this.#size[axis]);
    const start = inPixels(pointIn(this.#photo, press));
    const [x, y, width, height] = this.#box;
    const { corner } = press.target.dataset;
    if (!corner && this.#partial && press.target.matches(".box")) {
      return (point) => {
        const [px, py] = inPixels(point);
        this.#set([x + px - start[0], y + py - start[1], width, height]);
      };
    }
    const [ax, ay] = corner
      ? [corner[1] === "w" ? x + width : x, corner[0] === "n" ? y + height : y]
      : start;
    return (point) => {
      const [px, py] = inPixels(point);
      const sides = [Math.abs(px - ax), Math.abs(py - ay)];
      // A shaky click is not a box.
      if (!corner && Math.max(...sides) < this.#least) return;
      this.#set([Math.min(ax, px), Math.min(ay, py), ...sides]);
    };
  }

  #nudge(direction, resize) {
    const step = Math.ceil(KEY_STEP * Math.max(...this.#size));
    const [dx, dy] = direction.map((sign) => sign * step);
    const [x, y, width, height] = this.#box;
    this.#set(resize ? [x, y, width + dx, height + dy] : [x + dx, y + dy, width, height]);
  }

  get #least() {
    return Math.ceil(LEAST * Math.min(...this.#size));
  }

  #set(box, untouched = false) {
    this.#untouched = untouched;
    const [across, down] = this.#size;
    const width = clamp(Math.round(box[2]), this.#least, across);
    const height = clamp(Math.round(box[3]), this.#least, down);
    const x = clamp(Math.round(box[0]), 0, across - width);
    const y = clamp(Math.round(box[1]), 0, down - height);
    this.#box = [x, y, width, height];
    styled(this.#photo, {
      left: percent(x / across),
      top: percent(y / down),
      width: percent(width / across),
      height: percent(height / down),
    });
    this.#photo.classList.toggle("cropped", this.#partial);
    const own = this.#partial ? "Fit the box to the subject." : "Drag a box to work on one part.";
    this.#root.querySelector(".guide").textContent = this.auto
      ? "The model finds the subject. Drag to choose for it."
      : own;
  }
}
