// A box over the photo, as [x, y, width, height] in the photo's upright pixels.

import { ARROWS, clamp, draw, onDrag, percent, pointIn, styled } from "../dom.js";

const KEY_STEP = 0.025;
const LEAST = 0.05;
/** A press that travels fewer screen pixels than this is a click, and changes nothing. */
const SHAKE = 8;

/** Sets the CSS variables that lay `node` over a box in a photo of this size. */
export function placed(node, [x, y, width, height], [across, down]) {
  return styled(node, {
    left: percent(x / across),
    top: percent(y / down),
    width: percent(width / across),
    height: percent(height / down),
  });
}

export class Cropper {
  #root;
  #photo;
  #box;
  #editing = false;

  /** `changed` gets each new box, and whether more are likely to follow at once. */
  constructor(root, changed) {
    this.#root = root;
    onDrag(root, (press) => {
      // Until the user asks for a box, a finger on the photo scrolls the page.
      const scrolls = press.pointerType === "touch" && !this.#editing;
      if (scrolls || !this.#photo.size || press.target.closest("button")) return null;
      const mover = this.#mover(press);
      let moved = false;
      const move = (point, { clientX, clientY }) => {
        moved ||= Math.hypot(clientX - press.clientX, clientY - press.clientY) >= SHAKE;
        if (moved) this.#set(mover(this.#inPixels(point)), true);
      };
      return { move, end: () => moved && changed(this.#box) };
    });
    root.querySelector(".box").onkeydown = (event) => {
      if (!ARROWS[event.key]) return;
      event.preventDefault();
      this.#nudge(ARROWS[event.key], event.shiftKey);
      changed(this.#box, true);
    };
  }

  /** With no box, the whole photo is lit. Only a box that is `editing` has handles. */
  show(photo, box, editing) {
    if (photo !== this.#photo) draw(this.#root.querySelector("canvas"), photo.image);
    this.#photo = photo;
    styled(this.#root, { aspect: photo.image.width / photo.image.height });
    this.#root.classList.toggle("croppable", Boolean(photo.size));
    if (photo.size) this.#set(box ?? [0, 0, ...photo.size], editing);
  }

  #inPixels(point) {
    return point.map((share, axis) => share * this.#photo.size[axis]);
  }

  /** A press on a corner resizes the box, one inside moves it, and any other draws a new one. */
  #mover(press) {
    const start = this.#inPixels(pointIn(this.#root, press));
    const [x, y, width, height] = this.#box;
    const { corner } = press.target.dataset;
    const canMove = String([width, height]) !== String(this.#photo.size);
    if (canMove && press.target.matches(".box")) {
      return ([px, py]) => [x + px - start[0], y + py - start[1], width, height];
    }
    const [ax, ay] = corner
      ? [corner[1] === "w" ? x + width : x, corner[0] === "n" ? y + height : y]
      : start;
    return ([px, py]) => [Math.min(ax, px), Math.min(ay, py), Math.abs(px - ax), Math.abs(py - ay)];
  }

  #nudge(direction, resize) {
    const step = Math.ceil(KEY_STEP * Math.max(...this.#photo.size));
    const [dx, dy] = direction.map((sign) => sign * step);
    const [x, y, width, height] = this.#box;
    this.#set(resize ? [x, y, width + dx, height + dy] : [x + dx, y + dy, width, height], true);
  }

  #set(box, editing) {
    const [across, down] = this.#photo.size;
    const least = Math.ceil(LEAST * Math.min(across, down));
    const width = clamp(Math.round(box[2]), least, across);
    const height = clamp(Math.round(box[3]), least, down);
    const x = clamp(Math.round(box[0]), 0, across - width);
    const y = clamp(Math.round(box[1]), 0, down - height);
    this.#box = [x, y, width, height];
    this.#editing = editing;
    placed(this.#root, this.#box, this.#photo.size).classList.toggle("editing", editing);
  }
}
