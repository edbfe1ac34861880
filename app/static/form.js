// A tab's settings: when a change counts, and whether a number is allowed.

const LONGEST_CLICK_MS = 1000;

// Mouse events, since those of a tap come together with its click, after the finger has lifted.
let pressed = false;
for (const type of ["mousedown", "mouseup", "keydown"]) {
  addEventListener(type, () => (pressed = type === "mousedown"), { capture: true });
}

export class FieldError extends Error {
  constructor(field) {
    super(field.dataset.rule);
    this.field = field;
  }
}

/** A field's number, or null if it is blank or disabled. */
export function numberIn(field) {
  const { validity, valueAsNumber: number } = field;
  if (field.disabled || (!field.value && !validity.badInput)) return null;
  const broken = validity.badInput || validity.rangeUnderflow || validity.rangeOverflow;
  const fractional = "whole" in field.dataset && !Number.isInteger(number);
  if (broken || fractional) throw new FieldError(field);
  return number;
}

/** Calls `changed` with the name of each field that changes. */
export function onChange(form, changed) {
  form.onsubmit = (event) => event.preventDefault();
  form.onchange = ({ target: { name, type } }) => {
    if (type === "number" && pressed) beforeClick(() => changed(name));
    else if (name) changed(name);
  };
}

/**
 * A press elsewhere ends the typing. Acting then could move the pressed control from under the
 * pointer, so this waits until the click has its target, and acts just before that gets it.
 */
function beforeClick(act) {
  const timer = setTimeout(once, LONGEST_CLICK_MS);
  addEventListener("click", once, { capture: true });

  function once() {
    clearTimeout(timer);
    removeEventListener("click", once, { capture: true });
    act();
  }
}
