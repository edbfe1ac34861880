// The tab that moves a photo toward another domain, hop by hop.

import { events, sample, send, withQuery } from "../api.js";
import { button, offer, stemOf } from "../dom.js";
import { framed } from "../files/pictures.js";
import { numberIn } from "../form.js";
import { Panel, SETTLE_MS } from "../panel.js";
import { Chooser } from "./chooser.js";
import { Input } from "./input.js";
import { Photo } from "./photo.js";
import { Viewer } from "./viewer.js";

/** The first is what the curl line saves. With no `extension`, a file has its frames' type. */
const DOWNLOADS = [
  { label: "Picture", format: "last" },
  { label: "GIF", format: "gif", extension: "gif" },
  { label: "MP4", format: "mp4", extension: "mp4" },
  { label: "Strip", format: "strip" },
  { label: "ZIP", format: "zip", extension: "zip" },
];
/** By the domain that each one shows. */
const SAMPLES = new Map([["cat", "cat.jpg"]]);
const FIRST_MODEL = "cat2dog";
const MAX_HOPS = 32;
const KEPT_PHOTOS = 4;
const SUBJECT_SIDE = 768;
/** Above this, full frames come as JPEG: PNG takes several times as long. */
const PNG_PIXELS = 1e6;

export class HopsTab {
  #cards;
  #panel;
  #chooser;
  #viewer;
  #input;
  /** The input's pixels, once they have been read. */
  #photo;
  /** The user's latest inputs, which they can go back to. */
  #kept = [];
  #request;
  #complete = false;

  constructor(root, cards) {
    this.#cards = cards;
    const panel = (this.#panel = new Panel(root, this, DOWNLOADS));
    this.#chooser = new Chooser(panel.find(".chooser"), (more) => this.run(more ? SETTLE_MS : 0));
    this.#viewer = new Viewer(panel.find(".viewer"), () => this.#request && panel.offerAnswer());
    offer(panel.fields.model, cards.map(({ name }) => [name]), FIRST_MODEL);
    this.changed("model");
  }

  get holdsWork() {
    return this.#kept.some(({ boxes }) => boxes.length);
  }

  get #card() {
    return this.#cards[this.#panel.fields.model.selectedIndex];
  }

  get #from() {
    return this.#card.domains.find((domain) => domain !== this.#panel.fields.to.value);
  }

  changed(name) {
    if (name !== "model") return;
    const { domains, reversible, hybrid, hops, size, native, description } = this.#card;
    const { fields } = this.#panel;
    const ways = reversible ? [domains, [...domains].reverse()] : [domains];
    offer(fields.to, ways.map(([from, to]) => [to, `${from} → ${to}`]), fields.to.value);
    const counts = Array.from({ length: MAX_HOPS }, (_, index) => index + 1);
    const choices = counts.map((count) => [count, count === hops ? `${count} (trained)` : count]);
    offer(fields.hops, hybrid ? [["auto"], ...choices] : choices, hops);
    Object.assign(fields.size, { value: "", placeholder: native ? "its own" : size });
    this.#panel.find(".about").textContent = description;
  }

  sample() {
    this.#use(new Input({ domain: this.#from }));
  }

  open(file) {
    this.#use(new Input({ file }));
  }

  run(delay) {
    // A sample gives way to one of the domain, or to none, unless the user has drawn on it.
    const { domain = this.#from, boxes } = this.#input ?? {};
    if (!this.#input || (domain !== this.#from && !boxes.length)) {
      this.#input = SAMPLES.has(this.#from) ? new Input({ domain: this.#from }) : null;
      this.#photo = null;
    }
    this.#input?.handTo(this.#card);
    this.#request = null;
    this.#complete = false;
    this.#showSources();
    this.#showPhoto();
    if (this.#input) this.#panel.run((signal) => this.#translate(signal), delay);
    else this.#panel.rest();
  }

  download({ format, extension }) {
    const { file, query } = this.#request;
    const picked = format === "last" && this.#viewer.picked;
    const blob = format === "last" && (picked || this.#complete) ? this.#viewer.blob : null;
    const what = format === "last" ? (picked ? `hop-${picked}` : "result") : "hops";
    const type = extension ?? blob?.type.split("/")[1] ?? (query.encoding || "png");
    const request = withQuery(this.#request, { hops: picked || query.hops, format });
    return { request, blob, name: `${stemOf(file)}-${what}.${type}` };
  }

  explain({ status, message }) {
    const { fields } = this.#panel;
    if (status === 422 && message.includes("found no subject")) {
      const actions = [["Take the whole picture", () => this.#chooser.takeWhole()]];
      if (this.#photo.size) actions.push(["Draw a box", () => this.#chooser.drawBox()]);
      return { text: `No ${this.#from} was found in this photo.`, actions };
    }
    if (!this.#photo) return { actions: [this.#panel.pickAnother] };
    return { controls: ["size", "hops"].filter((n) => message.includes(n)).map((n) => fields[n]) };
  }

  #use(input) {
    [this.#input, this.#photo] = [input, null];
    this.run();
  }

  #showSources() {
    const panel = this.#panel;
    const name = SAMPLES.get(this.#from);
    panel.find(".sample").hidden = !name;
    panel.find(".sample span").textContent = `Sample ${this.#from}`;
    if (name) panel.find(".sample img").src = `static/${name}`;
    panel.find(".blank").hidden = Boolean(this.#input);
    panel.find(".blank b").textContent = this.#from;
    const others = this.#kept.filter((each) => each !== this.#input);
    const back = (input) => button(`Back to ${input.file.name}`, () => this.#use(input), "quiet");
    panel.find(".kept").replaceChildren(...others.map(back));
  }

  /** `framing` is the server's picture of the subject, for a photo that cannot be cut here. */
  #showPhoto(framing) {
    const [input, photo, card] = [this.#input, this.#photo, this.#card];
    const { to, full } = this.#panel.fields;
    const scale = card.hybrid ? `Hybridness runs from 0 (${this.#from}) to 1 (${to.value}).` : "";
    this.#chooser.show(input, photo, card);
    const box = photo?.size && !full.checked && input.boxFor(card);
    const corners = box && input.isSearchedBy(card) && input.subjects[input.subject].corners;
    const part = corners ? photo.square(corners, SUBJECT_SIDE) : box && photo.part(box);
    this.#viewer.reset(framing || part || photo?.image, scale);
  }

  async #read(signal) {
    const input = this.#input;
    input.file ??= await sample(SAMPLES.get(input.domain), signal);
    const photo = await Photo.read(input.file, this.#card.name, signal);
    signal.throwIfAborted();
    this.#photo = photo;
    this.#showPhoto();
  }

  #query() {
    const { to, hops, size, full } = this.#panel.fields;
    const [width, height] = this.#photo.size ?? [Infinity, Infinity];
    return {
      model: this.#card.name,
      to: to.value,
      hops: hops.value,
      size: numberIn(size),
      ...this.#input.queryFor(this.#card),
      output: full.checked && "full",
      encoding: full.checked && width * height > PNG_PIXELS && "jpeg",
    };
  }

  async #translate(signal) {
    const input = this.#input;
    if (!this.#photo) await this.#read(signal);
    if (!input.domain || input.boxes.length) {
      this.#kept = [...new Set([input, ...this.#kept])].slice(0, KEPT_PHOTOS);
    }
    const request = (this.#request = { path: "translate", query: this.#query(), file: input.file });
    this.#panel.offerAnswer();
    let last = performance.now();
    const response = await send(request, signal).catch((error) => {
      if (!signal.aborted && error.message.includes("found no subject")) this.#found([]);
      throw error;
    });
    let start;
    for await (const event of events(response, signal)) {
      if (event.event === "start") start = event;
      if (event.subjects) {
        const canShow = this.#photo.size || request.query.output;
        const framing = !canShow && (await framed(request, signal));
        signal.throwIfAborted();
        this.#found(event.subjects, framing);
      }
      if (event.event === "frame") {
        const now = performance.now();
        this.#viewer.add(event, now - last);
        last = now;
      }
      if (event.event === "done") {
        this.#complete = true;
        const made = `${event.hops} hop${event.hops === 1 ? "" : "s"}`;
        const took = `${Math.round(event.total_ms)} ms on the server`;
        return `${made} at ${start.width}×${start.height}, ${took}`;
      }
    }
  }

  #found(subjects, framing) {
    const known = JSON.stringify(subjects) === JSON.stringify(this.#input.subjects);
    if (!known) this.#input.subjects = subjects;
    if (!known || framing) this.#showPhoto(framing);
  }
}
