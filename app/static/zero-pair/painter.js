// The tools that edit a painting: pointer, keys, palette, brush, undo and redo.

import { ARROWS, element, onDrag, percent, pointIn, styled } from "../dom.js";
import { classesOf, lookOf, swatch } from "./looks.js";
import { Painting, WIDTH } from "./painting.js";

export class Painter {
  #tools;
  #view;
  /** A painting for each modality, which is kept while other inputs are in view. */
  #paintings = new Map();
  /** Null while nothing is being painted. */
  #painting = null;
  /** A class map that can be copied into the painting. */
  #original;
  #find = (selector) => this.#tools.querySelector(selector);

  /** `changed` follows each stroke, and is told whether more are likely to follow at once. */
  constructor(tools, view, changed) {
    this.#tools = tools;
    this.#view = view;
    const { surface } = view;
    onDrag(surface, (press) => {
      if (!this.#painting) return null;
      let last = pointIn(surface, press);
      this.#painting.remember();
      this.#stroke(last, last);
      return { move: (point) => this.#stroke(last, (last = point)), end: changed };
    });
    // By the time this runs, the view has moved its point for an arrow key.
    surface.addEventListener("keydown", (event) => {
      const paints = event.key === " " || (event.shiftKey && ARROWS[event.key]);
      if (!this.#painting || !paints) return;
      event.preventDefault();
      if (!event.repeat) this.#painting.remember();
      this.#stroke(view.point, view.point);
      changed(true);
    });

    const edits = {
      ".undo": () => this.#painting.undo(),
      ".redo": () => this.#painting.redo(),
      ".empty": () => this.#painting.replace(null),
      ".trace": () => this.#painting.replace(this.#original),
    };
    for (const [selector, edit] of Object.entries(edits)) {
      this.#find(selector).onclick = () => {
        edit();
        this.#draw();
        changed();
      };
    }
    addEventListener("keydown", ({ key, ctrlKey, metaKey, shiftKey, target }) => {
      const ours = tools.offsetParent && target.type !== "number"; // a field has its own undo
      if (ours && (ctrlKey || metaKey) && key.toLowerCase() === "z") {
        this.#find(shiftKey ? ".redo" : ".undo").click();
      }
    });
    const brush = this.#find(".brush");
    brush.oninput = () => styled(surface, { brush: percent(brush.value / WIDTH) });
    brush.oninput();
  }

  get map() {
    return this.#painting?.map;
  }

  get holdsWork() {
    return [...this.#paintings.values()].some(({ edited }) => edited);
  }

  hasEdited(modality) {
    return Boolean(this.#paintings.get(modality)?.edited);
  }

  /** Resumes the user's painting. With none, it starts from `original`, or from an empty room. */
  begin(modality, aspect, original) {
    if (!this.hasEdited(modality)) {
      this.#paintings.set(modality, new Painting(modality, aspect, original));
    }
    this.#painting = this.#paintings.get(modality);
    this.#original = original;
    const choices = classesOf(modality).map((each, index) => {
      const radio = { type: "radio", name: "class", value: each.id, checked: !index };
      const input = element("input", { ...radio, className: "unseen" });
      return element("label", {}, input, swatch(each));
    });
    this.#find(".palette").replaceChildren(...choices);
    this.#find(".trace").hidden = !original;
    this.#tools.hidden = false;
    this.#draw();
  }

  end() {
    this.#painting = null;
    this.#tools.hidden = true;
  }

  #stroke(from, to) {
    if (!this.#painting) return;
    const id = Number(this.#find(":checked").value);
    this.#painting.stroke(from, to, id, this.#find(".brush").value / 2);
    this.#draw();
  }

  #draw() {
    const { map, modality, past, future } = this.#painting;
    this.#view.show(map, lookOf(modality, map));
    this.#find(".undo").disabled = !past.length;
    this.#find(".redo").disabled = !future.length;
  }
}
