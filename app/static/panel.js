// What both tabs have: one run at a time, its status and errors, and ways to save its answer.

import { Alert } from "./alert.js";
import { Command } from "./curl.js";
import { button, onFile, template } from "./dom.js";
import { download } from "./download.js";
import { FieldError, onChange } from "./form.js";

export const SETTLE_MS = 200;
/** The statuses that blame the file or the settings, so that trying again cannot help. */
const REFUSALS = [413, 415, 422];

export class Panel {
  /** An action for an alert. */
  pickAnother = ["Choose another file", () => this.find(".pick").click()];
  #latest = new AbortController();
  #tab;
  #formats;
  #alert;
  #command;

  /**
   * The tab has `open(file)`, `sample()`, `changed(name)` and `run()`. Its `explain(refusal)` gives
   * what an Alert shows, and its `download(format)` a { request, name, blob } for one of `formats`.
   */
  constructor(root, tab, formats) {
    [this.root, this.#tab, this.#formats] = [root, tab, formats];
    this.find(".result").prepend(template("progress"));
    this.find(".result").append(template("downloads"));
    this.#command = new Command(root);
    this.#alert = new Alert(root);
    this.fields = this.find("form").elements;

    onFile(this.find(".source [type=file]"), root.querySelectorAll(".pick"), (f) => tab.open(f));
    onChange(this.find("form"), (name) => {
      tab.changed(name);
      tab.run();
    });
    this.find(".sample").onclick = () => tab.sample();
    this.find(".progress .retry").onclick = () => tab.run();
    this.find(".progress .cancel").onclick = () => {
      this.#latest.abort();
      this.#report("stopped", "Cancelled.");
      this.find(".progress .retry").focus();
    };
    const saver = (format) => button(format.label, () => this.#save(format));
    this.find(".downloads").append(...formats.map(saver));
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  /** Aborts the last work, and withdraws all that was said of it. */
  rest() {
    this.#latest.abort();
    this.#alert.clear();
    this.#command.hide();
    this.find(".downloads").disabled = true;
    this.#report("idle", "");
  }

  /**
   * Starts `work` in place of the last, which gives a status line. The work must check its signal
   * between waiting and showing anything. A `delay` lets a run of key presses settle.
   */
  async run(work, delay = 0) {
    this.rest();
    const { signal } = (this.#latest = new AbortController());
    this.#report("working", "Working…");
    try {
      if (delay) await new Promise((resolve) => setTimeout(resolve, delay));
      signal.throwIfAborted();
      const status = await work(signal);
      if (!signal.aborted) this.#report("idle", status);
    } catch (error) {
      if (signal.aborted) return;
      this.find(".downloads").disabled = true;
      this.#report("stopped", "No result.");
      this.#alert.show(this.#explain(error));
    }
  }

  /** Enables the downloads and the curl line. They need only the request, and not its answer. */
  offerAnswer() {
    this.find(".downloads").disabled = false;
    this.#command.show(this.#tab.download(this.#formats[0]));
  }

  #save(format) {
    // This very click may have ended the typing of a number that is refused.
    if (this.find(".downloads").disabled) return;
    const wanted = this.#tab.download(format);
    this.#command.show(wanted);
    download(this.find(".transfers"), wanted);
  }

  #explain(error) {
    if (error instanceof FieldError) return { text: error.message, controls: [error.field] };
    const text = `That did not work: ${error.message}.`;
    if (REFUSALS.includes(error.status)) return { text, ...this.#tab.explain(error) };
    return { text, actions: [["Try again", () => this.#tab.run()]] };
  }

  #report(state, status) {
    this.root.ariaBusy = state === "working";
    this.find(".status").textContent = status;
    this.find(".progress .cancel").hidden = state !== "working";
    this.find(".progress .retry").hidden = state !== "stopped";
  }
}
