// The tab that translates between a model's modalities, from a file or from a painting.

import { sample, send, withQuery } from "../api.js";
import { goTo, offer, stemOf } from "../dom.js";
import { npyFile, readNpy } from "../files/npy.js";
import { numberIn } from "../form.js";
import { Panel, SETTLE_MS } from "../panel.js";
import { Contents } from "./contents.js";
import { Fusion } from "./fusion.js";
import { lookOf } from "./looks.js";
import { MapView } from "./map-view.js";
import { Painter } from "./painter.js";

/** The first is what the curl line saves. */
const DOWNLOADS = [
  { label: "With legend", format: "preview", ending: "-preview.png" },
  { label: "PNG", format: "png", ending: ".png" },
  { label: "NumPy", format: "npy", ending: ".npy" },
];
const SAMPLE = "room-depth.png";
const FIRST_MODEL = "indoor";
const UNIT_NAMES = { 1: "metres", 1000: "millimetres" };
const HELP = {
  looking: "Point at either picture to read both, or at a class in a legend to see where it is.",
  painting:
    "Drag on the first picture to paint. From the keyboard, the arrows move the brush, " +
    "and Space or Shift with an arrow paints.",
};

export class ZeroPairTab {
  #cards;
  #hopper;
  #panel;
  #given;
  #answer;
  #painter;
  #fusion;
  /** { file, contents, reason }. The first run fetches a missing file, and reads it. */
  #input = {};
  /** The latest class map in view, as { map, modality }, which a painting can start from. */
  #classMap;
  #request;
  #target;

  constructor(root, cards, allCards) {
    this.#cards = cards;
    this.#hopper = allCards.find(({ kind }) => kind === "ganhopper")?.name;
    const panel = (this.#panel = new Panel(root, this, DOWNLOADS));
    const moved = (point) => views.forEach((view) => view.moveTo(point));
    const views = [".given", ".answer"].map((side) => new MapView(panel.find(side), moved));
    [this.#given, this.#answer] = views;
    this.#fusion = new Fusion(panel.find(".fusion"), () => this.run());
    this.#painter = new Painter(panel.find(".tools"), this.#given, (more) => {
      panel.run((signal) => this.#predictPainting(signal), more ? SETTLE_MS : 0);
    });
    panel.find(".paint").onclick = () => {
      if (!this.#painter.map) this.#paint();
      this.run();
    };
    panel.find(".reading button").onclick = () => goTo(panel.fields.source);
    offer(panel.fields.model, cards.map(({ name }) => [name]), FIRST_MODEL);
    this.changed("model");
  }

  get holdsWork() {
    return this.#painter.holdsWork;
  }

  get #card() {
    return this.#cards[this.#panel.fields.model.selectedIndex];
  }

  /** The name of the model's first modality of this type. */
  #named(type) {
    return Object.entries(this.#card.modalities).find(([, each]) => each.type === type)?.[0];
  }

  get #classes() {
    return this.#card.modalities[this.#named("categorical")];
  }

  changed(name) {
    const { source, fov } = this.#panel.fields;
    if (name === "source") {
      this.#input.reason = "you chose that";
      this.#setSource(source.value);
    }
    if (name !== "model") return;
    const { modalities, description } = this.#card;
    const kept = Object.hasOwn(modalities, source.value);
    offer(source, Object.keys(modalities).map((each) => [each]), source.value);
    this.#setSource(source.value);
    if (!kept) this.#input.reason = null;
    fov.placeholder = this.#card.fov ?? "";
    this.#panel.find(".about").textContent = description;
    this.#panel.find(".sample").hidden = !this.#named("metric");
    const wouldShowSample = !this.#input.file || this.#input.file.url;
    const paints = this.#painter.map || (wouldShowSample && !this.#named("metric"));
    if (paints && this.#classes) this.#paint();
    else this.#painter.end();
  }

  sample() {
    this.open(null);
  }

  open(file) {
    this.#painter.end();
    this.#startAfresh();
    this.#input = { file };
    this.run();
  }

  run() {
    const panel = this.#panel;
    const painting = Boolean(this.#painter.map);
    const resumes = !painting && this.#painter.hasEdited(this.#classes);
    panel.root.classList.toggle("painting", painting);
    panel.find("#map-help").textContent = painting ? HELP.painting : HELP.looking;
    panel.find(".paint").hidden = !this.#classes;
    panel.find(".paint").textContent = resumes ? "Back to your painting" : "Paint a room";
    panel.find(".reading").hidden = painting || !this.#input.reason;
    panel.fields.source.disabled = painting;
    this.#answer.clear();
    if (!painting) this.#given.clear();
    panel.run((signal) => (painting ? this.#predictPainting(signal) : this.#predictFile(signal)));
  }

  download({ format, ending }) {
    const name = `${stemOf(this.#request.file)}-${this.#target}${ending}`;
    return { request: withQuery(this.#request, { format }), name };
  }

  explain({ status, message }) {
    const { source, units, turn } = this.#panel.fields;
    if (/^the map does not look upright/.test(message)) {
      return { text: "The map does not look upright.", controls: [turn] };
    }
    if (/^in the field|not one view/.test(message)) {
      const text = `The file to fuse was refused: ${message.replace(/^in the field .*?, /, "")}.`;
      return { text, controls: [this.#fusion.button] };
    }
    if (this.#painter.map) return {};
    // A picture of depth has no unit that would make it usable, though its refusal names units.
    const aboutUnit = message.includes("units_per_meter") && !message.includes("picture of depth");
    const why = message.replaceAll("units_per_meter=", "the units per metre to ");
    const reason = why.replaceAll("units_per_meter", "the units per metre");
    return {
      text: `The file was read as ${source.value}, and refused: ${reason}.`,
      controls: [aboutUnit && units, status !== 413 && source].filter(Boolean),
      actions: aboutUnit ? [] : [this.#panel.pickAnother],
    };
  }

  /** What was said of one input would give wrong answers for the next. */
  #startAfresh() {
    const { fov, units, turn } = this.#panel.fields;
    fov.value = units.value = turn.value = "";
    this.#fusion.clear();
  }

  /** The target becomes, if it can, the one that training never paired with this source. */
  #setSource(name) {
    const { modalities, anchor } = this.#card;
    const { source, target, units } = this.#panel.fields;
    source.value = name;
    const others = Object.keys(modalities).filter((each) => each !== name);
    offer(target, others.map((each) => [each]), others.find((each) => each !== anchor));
    units.disabled = modalities[name].type !== "metric";
    units.placeholder = "";
  }

  #paint() {
    const { map, modality } = this.#classMap ?? {};
    this.#startAfresh();
    this.#input.reason = null;
    this.#setSource(this.#named("categorical"));
    this.#painter.begin(this.#classes, this.#card.aspect, modality === this.#classes ? map : null);
  }

  async #predictFile(signal) {
    const input = this.#input;
    if (!input.contents) {
      input.file ??= await sample(SAMPLE, signal);
      const contents = await Contents.read(input.file, this.#hopper, signal);
      signal.throwIfAborted();
      input.contents = contents;
    }
    if (!input.reason) {
      const [type, reason] = input.contents.guess(this.#classes);
      this.#setSource(this.#named(type) ?? Object.keys(this.#card.modalities)[0]);
      input.reason = this.#named(type) ? reason : "the model has nothing more fitting";
    }
    this.#showFile(input);
    return this.#predict(input.file, signal);
  }

  /** Shows the file before the server answers, so that a refused one can be seen too. */
  #showFile({ file, contents, reason }) {
    const { source, units } = this.#panel.fields;
    const modality = this.#card.modalities[source.value];
    const { picture } = contents;
    const map = modality.type === "categorical" ? contents.labels(modality) : contents.map;
    const stated = numberIn(units);
    const assumed = map && (map.type?.[0] === "f" ? 1 : 1000);
    if (map && !(picture && modality.type === "image")) {
      this.#show(this.#given, map, modality, stated ?? assumed);
    } else if (picture) this.#given.showPicture(picture);
    else this.#given.clear("This page cannot draw this file.");

    const unit = units.disabled ? null : (stated ?? assumed);
    const unitName = UNIT_NAMES[unit] ?? `${unit} units per metre`;
    const aboutUnit = unit ? ` It is ${stated ? "" : "assumed to be "}in ${unitName}.` : "";
    const sentence = `${file.name} is read as ${source.value}, because ${reason}.${aboutUnit}`;
    this.#panel.find(".reading span").textContent = sentence;
    this.#panel.find(".reading").hidden = false;
  }

  async #predictPainting(signal) {
    try {
      return await this.#predict(npyFile(this.#painter.map, "painting.npy"), signal);
    } catch (error) {
      // The last stroke's answer stays up, to spare a flicker, but not in place of a failed one.
      if (!signal.aborted) this.#answer.clear();
      throw error;
    }
  }

  async #predict(file, signal) {
    const { name, modalities } = this.#card;
    const { source, target, fov, units, turn } = this.#panel.fields;
    this.#fusion.show(this.#card, source.value, target.value);
    const { second, alpha } = this.#fusion;
    this.#given.title = `${source.value} · ${file.name}`;
    this.#answer.title = `${target.value} · predicted${second ? ` with ${second.file.name}` : ""}`;
    const query = { model: name, fov: numberIn(fov), units_per_meter: numberIn(units), alpha };
    query.turn = turn.value || (this.#painter.map ? "0" : null); // a half-made painting has no up
    this.#request = { path: `zero-pair/${source.value}-to-${target.value}`, query, file, second };
    this.#target = target.value;
    this.#panel.offerAnswer();

    const began = performance.now();
    const response = await send(withQuery(this.#request, { format: "npy" }), signal);
    const map = readNpy(await response.arrayBuffer());
    signal.throwIfAborted();
    const took = Math.round(performance.now() - began);
    if (!query.units_per_meter) units.placeholder = response.headers.get("X-Units-Per-Meter") ?? "";
    this.#show(this.#answer, map, modalities[target.value]);
    const median = response.headers.get("X-Median-Depth");
    const depth = median ? `. The input's median depth is ${Number(median).toFixed(2)} m` : "";
    return `${map.width}×${map.height} in ${took} ms${depth}`;
  }

  #show(view, map, modality, units) {
    view.show(map, lookOf(modality, map, units));
    if (modality.type === "categorical") this.#classMap = { map, modality };
  }
}
