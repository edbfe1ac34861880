// A message that stays on the screen wherever the page is scrolled, with the ways to settle it.

import { button, goTo, template } from "./dom.js";

export class Alert {
  #box = template("alert").firstElementChild;
  #controls = [];

  constructor(parent) {
    parent.append(this.#box);
    this.#box.querySelector(".dismiss").onclick = () => (this.#box.hidden = true);
  }

  /** Each of `controls` is marked and gets a button that leads to it. An action is [label, act]. */
  show({ text, controls = [], actions = [] }) {
    this.clear();
    this.#controls = controls;
    for (const control of controls) control.ariaInvalid = true;
    const ways = [...controls.map((each) => [each.dataset.remedy, () => goTo(each)]), ...actions];
    this.#box.querySelector(".row").replaceChildren(...ways.map((way) => button(...way)));
    this.#box.hidden = false;
    this.#box.querySelector("p").textContent = text;
  }

  clear() {
    for (const control of this.#controls) control.ariaInvalid = null;
    this.#box.hidden = true;
  }
}
