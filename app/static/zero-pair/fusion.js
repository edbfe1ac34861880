// A second file, of the model's anchor, and the weight with which the two are fused.

import { draw, onFile } from "../dom.js";
import { browserPicture } from "../files/pictures.js";

export class Fusion {
  #root;
  #find = (selector) => this.#root.querySelector(selector);
  #file = null;
  #names = {};

  constructor(root, changed) {
    this.#root = root;
    this.button = this.#find(".add");
    onFile(this.#find("[type=file]"), [this.button], (file) => {
      this.#take(file);
      changed();
    });
    this.#find(".remove").onclick = () => {
      this.clear();
      this.button.focus();
      changed();
    };
    this.#find("[name=alpha]").oninput = () => this.#showWeights();
  }

  /** The `second` of a request, if there is a file and the route can use it. */
  get second() {
    return this.#file && !this.#root.disabled && { field: this.#names.anchor, file: this.#file };
  }

  /** As text, since a weight of 0 is not a blank. */
  get alpha() {
    return this.second && this.#find("[name=alpha]").value;
  }

  clear() {
    this.#file = null;
  }

  show({ anchor, alpha }, source, target) {
    const possible = source !== anchor && target !== anchor;
    this.#names = { anchor, source };
    this.#root.disabled = !possible;
    this.#find(".hint").textContent = possible
      ? `Add ${anchor} of the same view, and the model uses both.`
      : `Only for a route that neither starts nor ends at ${anchor}.`;
    this.#find(".add span").textContent = this.#file?.name ?? `Add a file of ${anchor}`;
    this.#find(".remove").hidden = this.#find("label").hidden = !this.#file;
    if (!this.#file) {
      this.#find("canvas").hidden = true;
      this.#find("[name=alpha]").value = alpha;
    }
    this.#showWeights();
  }

  async #take(file) {
    this.#file = file;
    const picture = await browserPicture(file);
    if (file !== this.#file) return;
    if (picture) draw(this.#find("canvas"), picture);
    this.#find("canvas").hidden = !picture;
  }

  #showWeights() {
    const { anchor, source } = this.#names;
    const share = Math.round(100 * this.#find("[name=alpha]").value);
    this.#find(".weights").textContent = `${share}% ${source}, ${100 - share}% ${anchor}`;
  }
}
