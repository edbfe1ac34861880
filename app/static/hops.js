// The tab that moves a photo toward another domain, hop by hop.

import { events, sample, send, withQuery } from "./api.js";
import { Cropper } from "./cropper.js";
import { offer, save } from "./dom.js";
import { Panel, SETTLE_MS } from "./panel.js";
import { cutSquare, framed, readPhoto } from "./photo.js";
import { Viewer } from "./viewer.js";

const SAMPLE = { name: "cat.jpg", model: "cat2dog" };
const MAX_HOPS = 32;
/** Above this, full frames come as JPEG: PNG takes several times as long. */
const PNG_PIXELS = 1e6;

export class HopsTab {
  #cards;
  #panel;
  #cropper;
  #viewer;
  /** { file, photo }. The first run fetches a missing file, and reads the photo. */
  #input;
  #request;

  constructor(root, cards) {
    this.#cards = cards;
    const panel = (this.#panel = new Panel(root, this));
    this.#cropper = new Cropper(panel.find(".cropper"), (more) => this.run(more ? SETTLE_MS : 0));
    this.#viewer = new Viewer(panel.find(".viewer"));
    offer(panel.fields.model, cards.map(({ name }) => [name]), SAMPLE.model);
    this.changed("model");
  }

  get #card() {
    return this.#cards[this.#panel.fields.model.selectedIndex];
  }

  changed(name) {
    if (name !== "model") return;
    const { domains, reversible, hybrid, hops, size, native, finder, description } = this.#card;
    const { fields } = this.#panel;
    const ways = reversible ? [domains, [...domains].reverse()] : [domains];
    offer(fields.to, ways.map(([from, to]) => [to, `${from} → ${to}`]));
    const counts = Array.from({ length: MAX_HOPS }, (_, index) => index + 1);
    const choices = counts.map((count) => [count, count === hops ? `${count}, as trained` : count]);
    offer(fields.hops, hybrid ? [["auto"], ...choices] : choices, hops);
    Object.assign(fields.size, { value: "", placeholder: native ? "its own" : size });
    this.#cropper.finds = Boolean(finder);
    this.#panel.find(".about").textContent = description;
  }

  sample() {
    this.open(null);
  }

  open(file) {
    this.#input = { file };
    this.#cropper.hide();
    this.run();
  }

  run(delay) {
    const input = this.#input;
    this.#showInput();
    this.#panel.run(async (signal) => {
      if (!input.photo) {
        input.file ??= await sample(SAMPLE.name, signal);
        const photo = await readPhoto(input.file, this.#card.name, signal);
        signal.throwIfAborted();
        input.photo = photo;
        if (photo.croppable) this.#cropper.show(photo.image);
        this.#showInput();
      }
      return this.#translate(input, signal);
    }, delay);
  }

  download(format) {
    const encoding = this.#request.query.encoding || "png";
    if (format === "frame") {
      const { blob, hop } = this.#viewer.frame;
      save(blob, `hop-${hop}.${encoding}`);
    } else {
      const name = `hops.${format === "strip" ? encoding : format}`;
      this.#panel.download(withQuery(this.#request, { format }), name);
    }
  }

  /** `subject` is a picture of the one that the model has found. */
  #showInput(subject) {
    const { to, full } = this.#panel.fields;
    const from = this.#card.domains.find((domain) => domain !== to.value);
    const scale = this.#card.hybrid ? `Hybridness runs from 0 (${from}) to 1 (${to.value}).` : "";
    const part = (!full.checked && this.#cropper.crop) || undefined;
    this.#viewer.reset(subject ?? this.#input.photo?.image, part, scale);
  }

  async #translate({ file, photo: { image, croppable } }, signal) {
    const { to, hops, size, full } = this.#panel.fields;
    const large = !croppable || image.width * image.height > PNG_PIXELS;
    const query = {
      model: this.#card.name,
      to: to.value,
      hops: hops.value,
      size: size.value,
      crop: this.#cropper.crop?.join() ?? (this.#card.finder && !this.#cropper.auto && "none"),
      output: full.checked && "full",
      encoding: full.checked && large && "jpeg",
    };
    this.#request = { path: "translate", query, file };
    let last = performance.now();
    const response = await send(this.#request, signal);
    signal.throwIfAborted();
    this.#panel.command.show(this.#request);
    let start;
    for await (const event of events(response, signal)) {
      if (event.event === "start") start = event;
      if (event.subjects) {
        const [{ box, corners }] = event.subjects;
        this.#cropper.found(box);
        const cut = () => (croppable ? cutSquare(image, corners) : framed(this.#request, signal));
        const subject = !query.output && (await cut());
        signal.throwIfAborted();
        if (subject) this.#showInput(subject);
      }
      if (event.event === "frame") {
        const now = performance.now();
        this.#viewer.add(event, now - last);
        last = now;
      }
      if (event.event === "done") {
        const made = `${event.hops} hop${event.hops === 1 ? "" : "s"}`;
        const took = `${Math.round(event.total_ms)} ms on the server`;
        const note = croppable ? "" : ". This file is too large to crop here";
        return `${made} at ${start.width}×${start.height}, ${took}${note}`;
      }
    }
  }
}
