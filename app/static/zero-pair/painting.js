// A map of class ids with its history. It is an array, since a canvas would blend ids at edges.

import { clamp } from "../dom.js";
import { UNLABELLED, classesOf } from "./looks.js";

export const WIDTH = 400;
const UNDO_STEPS = 100;

export class Painting {
  past = [];
  future = [];
  #aspect;

  /** Starts from a copy of the class map `original`, or else from an empty room. */
  constructor(modality, aspect, original) {
    this.modality = modality;
    this.#aspect = aspect;
    this.#fill(original);
  }

  get edited() {
    return this.past.length + this.future.length > 0;
  }

  /** Begins a step that can be undone. */
  remember() {
    this.past = [...this.past, { ...this.map, values: this.map.values.slice() }].slice(-UNDO_STEPS);
    this.future = [];
  }

  undo() {
    this.future.push(this.map);
    this.map = this.past.pop();
  }

  redo() {
    this.past.push(this.map);
    this.map = this.future.pop();
  }

  replace(original) {
    this.remember();
    this.#fill(original);
  }

  /** Sets every pixel within `radius` of the line between two points. */
  stroke(from, to, id, radius) {
    const { width, height, values } = this.map;
    const [ax, ay] = [from[0] * width, from[1] * height];
    const [dx, dy] = [to[0] * width - ax, to[1] * height - ay];
    for (let y = 0; y < height; y++) {
      for (let x = 0; x < width; x++) {
        const along = clamp(((x - ax) * dx + (y - ay) * dy) / (dx * dx + dy * dy || 1), 0, 1);
        const away = (x - ax - along * dx) ** 2 + (y - ay - along * dy) ** 2;
        if (away <= radius ** 2) values[y * width + x] = id;
      }
    }
  }

  #fill(original) {
    const aspect = original ? original.width / original.height : this.#aspect;
    const height = Math.round(WIDTH / clamp(aspect, 0.25, 4));
    const idAt = original ? copyOf(original, this.modality) : emptyRoom(this.modality);
    const values = new Uint8Array(WIDTH * height).map((_, at) =>
      idAt(((at % WIDTH) + 0.5) / WIDTH, (Math.floor(at / WIDTH) + 0.5) / height),
    );
    this.map = { width: WIDTH, height, channels: 1, type: "u1", values };
  }
}

function copyOf({ width, height, values }, { classes }) {
  return (x, y) => {
    const id = values[Math.floor(y * height) * width + Math.floor(x * width)];
    return id in classes ? id : UNLABELLED;
  };
}

/** A room seen toward its far wall. A model that lacks these classes gets its first one. */
function emptyRoom(modality) {
  const classes = classesOf(modality);
  const named = (wanted) => classes.find(({ name }) => name.toLowerCase() === wanted)?.id;
  const wall = named("wall") ?? classes[0].id;
  const [floor, ceiling] = [named("floor") ?? wall, named("ceiling") ?? wall];
  return (x, y) => {
    const aside = Math.max(0, Math.abs(x - 0.5) - 0.27);
    if (y > 0.68 + aside) return floor;
    return y < 0.14 - 0.6 * aside ? ceiling : wall;
  };
}
