// Building and reading the page. Strings only ever become text nodes.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, className = "") =>
  element("button", { type: "button", className, onclick }, label);

export const template = (id) => document.getElementById(id).content.cloneNode(true);

/** Sets CSS variables. */
export function styled(node, variables) {
  for (const [name, value] of Object.entries(variables)) node.style.setProperty(`--${name}`, value);
  return node;
}

/** Fills a select from [value, text] pairs. It takes the first of them if `wanted` is absent. */
export function offer(select, choices, wanted) {
  const option = ([value, text = value]) => new Option(text, value, false, value === wanted);
  select.replaceChildren(...choices.map(option));
}

/** Makes each of `buttons` open the hidden file input `picker`. */
export function onFile(picker, buttons, open) {
  for (const each of buttons) each.onclick = () => picker.click();
  picker.onchange = () => {
    if (picker.files.length) open(picker.files[0]);
    picker.value = ""; // or the same file could not be chosen twice
  };
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000); // some browsers read it after the click
}

/** A file's name without its ending, made safe to begin another file's name. */
export const stemOf = ({ name }) =>
  name.replace(/\.\w+$/, "").replace(/[^\p{L}\p{N}-]+/gu, "_").slice(0, 40);

export function goTo(control) {
  control.scrollIntoView({ block: "center" });
  control.focus({ preventScroll: true });
}

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export const percent = (share) => `${100 * share}%`;

/** Where a pointer is in `node`, as shares of its width and height. */
export function pointIn(node, event) {
  const { left, top, width, height } = node.getBoundingClientRect();
  return [clamp((event.clientX - left) / width, 0, 1), clamp((event.clientY - top) / height, 0, 1)];
}

export const ARROWS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** `begin` gets each press, and gives the { move, end } that follow it, or nothing to pass. */
export function onDrag(node, begin) {
  node.addEventListener("pointerdown", (press) => {
    const drag = press.isPrimary && press.button === 0 && begin(press);
    if (!drag) return;
    const held = new AbortController();
    const follow = (type, handle) => {
      const ours = (event) => event.pointerId === press.pointerId && handle(event);
      node.addEventListener(type, ours, { signal: held.signal });
    };
    const release = () => {
      held.abort();
      drag.end?.();
    };
    node.setPointerCapture(press.pointerId);
    follow("pointermove", (event) => drag.move(pointIn(node, event), event));
    follow("pointerup", release);
    follow("pointercancel", release);
  });
}

const LONGEST = 1280;

/** A size that is enough for the screen: a photo's own can pass a phone's limit for a canvas. */
export function screenSize(width, height, longest = LONGEST) {
  const scale = Math.min(1, longest / Math.max(width, height));
  return [width, height].map((side) => Math.max(1, Math.round(side * scale)));
}

/** Fills a canvas with a part of an image. */
export function draw(canvas, image, part = [0, 0, image.width, image.height]) {
  [canvas.width, canvas.height] = screenSize(part[2], part[3]);
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(image, ...part, 0, 0, canvas.width, canvas.height);
  return canvas;
}
