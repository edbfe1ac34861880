// How each type of modality is shown: a pixel's colour, its value in words, and a legend.
// The legend of a class map is buttons, each with a class id as its value.

import { clamp, element, styled } from "../dom.js";

const NEAR_TO_FAR = [[253, 231, 140], [240, 130, 60], [180, 50, 110], [70, 30, 130], [15, 15, 60]];
export const UNLABELLED = 255;
const BLACK = [0, 0, 0];
const SATURATED = 65535;
const SAMPLES = 10_000;

/** `units` is how many of a depth map's values make a metre. */
export function lookOf(modality, map, units = 1) {
  return { categorical, metric, image }[modality.type](modality, map, units);
}

/** The classes that can be painted or predicted. */
export function classesOf({ classes, colours, ignore }) {
  const all = classes.map((name, id) => ({ id, name, colour: colours[id] }));
  return all.filter(({ id }) => id !== ignore);
}

export function swatch({ name, colour }) {
  return styled(element("span", { className: "swatch" }, name), { colour: `rgb(${colour})` });
}

function categorical(modality, { values }) {
  const known = [];
  for (const each of classesOf(modality)) known[each.id] = each;
  return {
    colour: (at) => known[values[at]]?.colour ?? BLACK,
    words: (at) => known[values[at]]?.name ?? "unlabelled",
    legend() {
      const counts = new Uint32Array(known.length);
      for (const id of values) counts[id]++;
      const present = known.filter(({ id }) => counts[id]);
      return present.sort((a, b) => counts[b.id] - counts[a.id]).map((each) => {
        const share = Math.round((100 * counts[each.id]) / values.length) || "<1";
        const parts = [swatch(each), element("small", {}, `${share}%`)];
        return element("button", { value: each.id }, ...parts);
      });
    },
  };
}

/** On a logarithmic scale over the map's own depths, since one room spans little of a model's. */
function metric(_, { values }, units) {
  const measured = (at) => values[at] > 0 && values[at] < Infinity && values[at] !== SATURATED;
  const found = [];
  const stride = Math.ceil(values.length / SAMPLES);
  for (let at = 0; at < values.length; at += stride) if (measured(at)) found.push(values[at]);
  found.sort((a, b) => a - b);
  const quantile = (share) => (found[Math.floor(share * found.length)] ?? units) / units;
  const near = quantile(0.005);
  const ratio = Math.max(quantile(0.995) / near, 1.5);
  const last = NEAR_TO_FAR.length - 1;
  return {
    colour(at) {
      if (!measured(at)) return BLACK;
      const along = last * clamp(Math.log(values[at] / units / near) / Math.log(ratio), 0, 1);
      const stop = Math.min(Math.floor(along), last - 1);
      const next = NEAR_TO_FAR[stop + 1];
      return NEAR_TO_FAR[stop].map((level, c) => level + (along - stop) * (next[c] - level));
    },
    words: (at) => (measured(at) ? `${(values[at] / units).toFixed(2)} m` : "no reading"),
    legend() {
      const metres = NEAR_TO_FAR.map((_, stop) => near * ratio ** (stop / last));
      const ticks = metres.map((each) => element("span", {}, `${each.toFixed(1)} m`));
      const stops = NEAR_TO_FAR.map((colour) => `rgb(${colour})`).join();
      return [styled(element("div", { className: "ramp" }, ...ticks), { stops })];
    },
  };
}

function image(_, { values, channels }) {
  const levels = (at) => [...values.subarray(at * channels, (at + 1) * channels)];
  const brightest = (most, value) => (value > most ? value : most);
  const gain = values instanceof Uint8Array ? 1 : 255 / values.reduce(brightest, 1);
  return {
    colour: (at) => (channels === 1 ? Array(3).fill(gain * values[at]) : [...levels(at), 0]),
    words: (at) => levels(at).join(", "),
    legend: () => [],
  };
}
