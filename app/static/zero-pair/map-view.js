// One map with its legend, and its value at a point. A point is shares of the width and height.

import { ARROWS, clamp, draw, percent, pointIn, screenSize, styled, template } from "../dom.js";

const KEY_STEP = 0.025;
/** How much of its colour a pixel keeps while another class is highlighted. */
const DIMMED = 0.2;

export class MapView {
  point = [0.5, 0.5];
  #root;
  #find = (selector) => this.#root.querySelector(selector);
  #map;
  #look;
  /** The ids of the class that was clicked in the legend, and of the one that is pointed at. */
  #pinned = null;
  #pointed = null;

  /** `moved` gets each point that the pointer or the arrow keys reach, and null as they leave. */
  constructor(root, moved) {
    this.#root = root;
    root.append(template("map"));
    const surface = (this.surface = this.#find(".surface"));
    surface.onpointermove = surface.onpointerdown = (event) => moved(pointIn(surface, event));
    surface.onpointerleave = ({ pointerType }) => {
      if (pointerType === "mouse") moved(null); // a finger's reading stays, since it covered it
    };
    surface.onfocus = () => moved(this.point);
    surface.onkeydown = (event) => {
      const direction = ARROWS[event.key];
      if (!direction) return;
      event.preventDefault();
      moved(this.point.map((share, axis) => clamp(share + KEY_STEP * direction[axis], 0, 1)));
    };

    const legend = this.#find(".legend");
    const idOf = ({ target }) => target.closest("button")?.value ?? null;
    legend.onpointerover = (event) => this.#highlight(this.#pinned, idOf(event));
    legend.onpointerleave = () => this.#highlight(this.#pinned, null);
    legend.onclick = (event) => {
      this.#highlight(idOf(event) === this.#pinned ? null : idOf(event), null);
    };
  }

  set title(title) {
    this.#find("h2").textContent = this.surface.ariaLabel = title;
  }

  clear(note = "") {
    this.#map = null;
    this.#find("canvas").hidden = true;
    this.#find(".hint").textContent = note;
    this.#find(".legend").replaceChildren();
    this.#read();
  }

  /** For a file whose values cannot be read here. */
  showPicture(image) {
    this.#present(draw(this.#find("canvas"), image));
  }

  show(map, look) {
    const canvas = this.#find("canvas");
    [canvas.width, canvas.height] = screenSize(map.width, map.height);
    this.#present(canvas);
    [this.#map, this.#look] = [map, look];
    this.#find(".legend").replaceChildren(...look.legend());
    if (!this.#entries.some(({ value }) => value === this.#pinned)) this.#pinned = null;
    this.#pointed = null;
    this.#paint();
    this.#read();
  }

  moveTo(point) {
    this.point = point ?? this.point;
    const [x, y] = this.point;
    this.#find(".cursor").hidden = !point;
    styled(this.surface, { x: percent(x), y: percent(y) }).classList.toggle("high", y < 0.25);
    this.#read();
  }

  get #entries() {
    return [...this.#root.querySelectorAll(".legend button")];
  }

  #highlight(pinned, pointed) {
    const same = pinned === this.#pinned && pointed === this.#pointed;
    [this.#pinned, this.#pointed] = [pinned, pointed];
    if (this.#map && !same) this.#paint();
  }

  #paint() {
    for (const entry of this.#entries) entry.ariaPressed = entry.value === this.#pinned;
    const lit = this.#pointed ?? this.#pinned;
    const isLit = (index) => lit === null || this.#map.values[index] === Number(lit);
    const canvas = this.#find("canvas");
    const { width, height } = canvas;
    const pixels = new ImageData(width, height);
    const { data } = pixels;
    for (let y = 0, at = 0; y < height; y++) {
      for (let x = 0; x < width; x++) {
        const index = this.#indexAt((x + 0.5) / width, (y + 0.5) / height);
        const colour = this.#look.colour(index);
        const gain = isLit(index) ? 1 : DIMMED;
        for (let channel = 0; channel < 3; channel++) data[at++] = gain * colour[channel];
        data[at++] = 255;
      }
    }
    canvas.getContext("2d").putImageData(pixels, 0, 0);
  }

  #present(canvas) {
    this.clear();
    canvas.hidden = false;
    styled(this.surface, { aspect: canvas.width / canvas.height });
  }

  #indexAt(x, y) {
    const { width, height } = this.#map;
    const row = Math.min(Math.floor(y * height), height - 1);
    return row * width + Math.min(Math.floor(x * width), width - 1);
  }

  #read() {
    const known = this.#map && !this.#find(".cursor").hidden;
    const index = known && this.#indexAt(...this.point);
    this.#find("output").value = known ? this.#look.words(index) : "";
    const id = known && String(this.#map.values[index]);
    for (const entry of this.#entries) entry.ariaCurrent = entry.value === id;
  }
}
