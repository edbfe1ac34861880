// Choosing the part of a photo to translate: a subject that was found, a box, or all of it.

import { button, element, goTo } from "../dom.js";
import { Cropper, placed } from "./cropper.js";

const THUMBNAIL = 64;

export class Chooser {
  #root;
  #find = (selector) => this.#root.querySelector(selector);
  #cropper;
  #changed;
  #input;
  #photo;
  /** The subjects that have buttons. */
  #listed;
  /** Whether the latest box came from the keys, whose further steps replace it. */
  #nudging = false;

  /** `changed` is told whether more changes are likely to follow at once. */
  constructor(root, changed) {
    this.#root = root;
    this.#changed = changed;
    this.#cropper = new Cropper(this.#find(".photo"), (box, more) => {
      if (more && this.#nudging) this.#input.boxes.pop();
      this.#input.boxes.push(box);
      this.#choose("box", undefined, more);
    });
    this.#find(".find").onclick = () => this.#choose("subject");
    this.#find(".draw").onclick = () => this.drawBox();
    this.#find(".whole").onclick = () => this.takeWhole();
    this.#find(".undo").onclick = () => {
      this.#input.boxes.pop();
      this.#choose("box");
    };
  }

  takeWhole() {
    this.#choose("whole");
  }

  /** Goes back to the user's box, or starts one in the middle of the photo. */
  drawBox() {
    const { boxes } = this.#input;
    const lengths = (share) => this.#photo.size.map((side) => Math.ceil(share * (side - 1)));
    if (!boxes.length) boxes.push([...lengths(0.2), ...lengths(0.6).map((side) => side || 1)]);
    this.#choose("box");
    goTo(this.#find(".box"));
  }

  show(input, photo, card) {
    this.#root.hidden = !photo;
    if (!photo) return;
    if (input.subjects !== this.#listed || photo !== this.#photo) this.#list(input.subjects, photo);
    [this.#input, this.#photo] = [input, photo];
    const { subjects, subject, boxes } = input;
    const choice = input.choiceFor(card);
    this.#cropper.show(photo, input.boxFor(card), choice === "box");

    for (const list of [".subjects", ".outlines"]) {
      this.#root.querySelectorAll(`${list} button`).forEach((each, index) => {
        each.ariaPressed = choice === "subject" && index === subject;
      });
    }
    const [find, draw, whole] = [".find", ".draw", ".whole"].map(this.#find);
    find.hidden = !card.finder || Boolean(subjects);
    find.ariaPressed = choice === "subject";
    draw.hidden = !photo.size;
    draw.textContent = boxes.length ? "Your box" : "Draw a box";
    draw.ariaPressed = choice === "box";
    whole.ariaPressed = choice === "whole";
    this.#find(".undo").hidden = choice !== "box" || boxes.length < 2;
    this.#find(".guide").textContent = guide(choice, subjects, photo);
  }

  #choose(choice, subject, more = false) {
    this.#nudging = more;
    this.#input.choose(choice, subject);
    this.#changed(more);
  }

  #list(subjects, photo) {
    this.#listed = subjects;
    const [chips, outlines] = [".subjects", ".outlines"].map(this.#find);
    chips.replaceChildren();
    outlines.replaceChildren();
    subjects?.forEach(({ box, corners }, index) => {
      const choose = () => this.#choose("subject", index);
      const chip = chips.appendChild(button(`Subject ${index + 1}`, choose, "pictured"));
      if (!photo.size) return;
      chip.prepend(photo.square(corners, THUMBNAIL));
      const number = Object.assign(button(index + 1, choose), { tabIndex: -1 });
      outlines.append(placed(element("div", {}, number), box, photo.size));
    });
  }
}

function guide(choice, subjects, { size }) {
  if (choice === "box") return "Drag the box or its corners, or draw another.";
  const count = subjects?.length;
  const found = ["No subject was found.", "One subject was found."][count];
  const summary = subjects ? (found ?? `${count} subjects were found. Pick one.`) : "";
  return size ? summary : `${summary} This file is too large to draw a box on here.`;
}
