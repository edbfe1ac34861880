// A chain's frames: the stage with its before/after slider, the scrubber and the film strip.

import { draw, element, onDrag, percent, styled } from "../dom.js";

/** Frames can arrive faster than the eye follows, so the stage gives each one this long. */
const STEP_MS = 320;
/** A side of the divider that is narrower than this, in percent, has no room for its label. */
const LABEL_ROOM = 20;
const stillness = matchMedia("(prefers-reduced-motion: reduce)");

export class Viewer {
  #root;
  #find = (selector) => this.#root.querySelector(selector);
  #frames = [];
  #hop = 0;
  #following = true;
  #timer;
  #chosen;

  /** `chosen` is called when the user picks a frame, or replays them all. */
  constructor(root, chosen) {
    this.#root = root;
    this.#chosen = chosen;
    const [stage, wipe, scrubber] = [".stage", ".wipe", ".scrubber"].map(this.#find);
    wipe.oninput = () => this.#divide(wipe.value);
    onDrag(stage, () => ({ move: ([x]) => this.#divide(100 * x) }));
    for (const view of this.#find(".views").children) view.onclick = () => this.#divide(view.value);
    scrubber.oninput = () => this.#choose(scrubber.valueAsNumber);
    this.#find(".replay").onclick = () => {
      this.#play();
      chosen();
    };
  }

  /** The hop that the user has picked, or 0 for the chain's end. */
  get picked() {
    return this.#following ? 0 : this.#hop;
  }

  /** The file of the picked frame, or of the latest one. */
  get blob() {
    return this.#frames.at(this.picked - 1).blob;
  }

  /** Forgets the frames, and shows the image that the next ones will cover. */
  reset(image, scale) {
    for (const { url } of this.#frames.splice(0)) URL.revokeObjectURL(url);
    this.#find(".film").replaceChildren();
    this.#find(".scrubber").max = 0;
    this.#root.hidden = !image;
    this.#following = true;
    clearTimeout(this.#timer);
    if (!image) return;
    const before = draw(this.#find(".before"), image);
    styled(this.#find(".stage"), { aspect: before.width / before.height });
    this.#find(".scale").textContent = scale;
    this.#addToFilm(draw(element("canvas"), before), element("b", {}, "original"));
    this.#play();
  }

  add({ hop, hybridness, image, media_type: type }, waited) {
    const text = atob(image);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    const blob = new Blob([bytes], { type });
    const url = URL.createObjectURL(blob);
    this.#frames.push({ blob, url });
    const bar = styled(element("span", { className: "bar" }), { share: percent(hybridness) });
    this.#addToFilm(
      element("img", { src: url, alt: `Hop ${hop}` }),
      ...(hybridness === null ? [] : [bar, element("b", {}, hybridness.toFixed(2))]),
      element("span", {}, `+${Math.round(waited)} ms`),
    );
    this.#find(".scrubber").max = hop;
    if (this.#following && stillness.matches) this.#show(hop);
    else if (this.#following && !this.#timer) this.#advance();
  }

  #addToFilm(...children) {
    const film = this.#find(".film");
    const hop = film.children.length;
    film.append(element("li", { onclick: () => this.#choose(hop) }, ...children));
  }

  #play() {
    this.#jump(0);
    this.#following = true;
    this.#timer = setTimeout(() => this.#advance(), STEP_MS);
  }

  #advance() {
    this.#timer = null;
    if (this.#hop >= this.#frames.length) return;
    this.#show(this.#hop + 1);
    this.#timer = setTimeout(() => this.#advance(), STEP_MS);
  }

  #choose(hop) {
    // A click can land on a frame whose chain has just been replaced.
    if (hop > this.#frames.length) return;
    this.#jump(hop);
    this.#following = false;
    this.#chosen();
  }

  /** A divider that hides most of the frame is moved out of its way. */
  #jump(hop) {
    clearTimeout(this.#timer);
    if (this.#find(".wipe").value > 100 - LABEL_ROOM) this.#divide(0);
    this.#show(hop);
  }

  /** Shows the original over so many percent of the stage, and labels each side that is in view. */
  #divide(share) {
    const wipe = this.#find(".wipe");
    wipe.value = share;
    styled(this.#find(".stage"), { wipe: `${wipe.value}%` });
    for (const view of this.#find(".views").children) view.ariaPressed = view.value === wipe.value;
    const original = this.#hop ? wipe.valueAsNumber : 100;
    this.#find(".tag.left").hidden = original < LABEL_ROOM;
    this.#find(".tag.right").hidden = original > 100 - LABEL_ROOM;
  }

  #show(hop) {
    this.#hop = hop;
    const [after, film] = [".after", ".film"].map(this.#find);
    after.hidden = !hop;
    // Without a source, the element cannot show an old chain's frame while a new one loads.
    if (hop) Object.assign(after, { src: this.#frames[hop - 1].url, alt: `After hop ${hop}` });
    else after.removeAttribute("src");
    this.#find(".tag.right").textContent = `hop ${hop}`;
    this.#divide(this.#find(".wipe").value);
    this.#find(".scrubber").value = hop;
    [...film.children].forEach((item, index) => (item.ariaCurrent = index === hop));
    const middle = (node) => node.offsetLeft + node.offsetWidth / 2;
    film.scrollLeft = middle(film.children[hop]) - middle(film);
  }
}
