// A photo's file, with the subjects found in it and the part that the user has chosen.

export class Input {
  /** "subject", "box" or "whole". Choosing one forgets nothing about the others. */
  #choice = "subject";
  #finder;
  /** As in the start event. It is null until a model has looked. */
  subjects = null;
  subject = 0;
  /** The user's boxes as [x, y, width, height], the latest last. */
  boxes = [];

  /** A sample has the `domain` that it shows, and gets its file when it is first used. */
  constructor({ file, domain }) {
    this.file = file;
    this.domain = domain;
  }

  choose(choice, subject = this.subject) {
    this.#choice = choice;
    this.subject = subject;
  }

  /** What this model will translate. One with no finder takes the box that another one found. */
  choiceFor({ finder }) {
    const impossible = this.#choice === "subject" && !finder && !this.subjects?.length;
    return impossible ? "whole" : this.#choice;
  }

  /** The box around that, if it is known and is not the whole picture. */
  boxFor(card) {
    const boxes = { subject: this.subjects?.[this.subject]?.box, box: this.boxes.at(-1) };
    return boxes[this.choiceFor(card)];
  }

  isSearchedBy(card) {
    return Boolean(card.finder) && this.choiceFor(card) === "subject";
  }

  /** Forgets the subjects if this model has a finder of its own, which may find others. */
  handTo({ name, finder }) {
    if (!finder || this.#finder === name) return;
    this.#finder = name;
    this.subjects = null;
    this.subject = 0;
  }

  /** The options that tell this model which part to translate. */
  queryFor(card) {
    if (this.isSearchedBy(card)) return { subject: this.subject && this.subject + 1 };
    return { crop: this.boxFor(card)?.join() ?? (card.finder && "none") };
  }
}
