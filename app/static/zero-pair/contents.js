// What an upload holds, and so which type of modality it is likely to be.

import { element, screenSize } from "../dom.js";
import { readMap } from "../files/maps.js";
import { packed, text } from "../files/numbers.js";
import { browserPicture, serverPicture } from "../files/pictures.js";
import { UNLABELLED } from "./looks.js";

const [BLACK, WHITE, GREY_STEP] = [0, 0xffffff, 0x010101];
/** The first bytes of JPEG, WebP, AVIF and HEIC, which the server takes only as photos. */
const LOSSY = /^(\xff\xd8|RIFF|....ftyp)/s;
/** So many different values can be class ids, even if the model has fewer classes. */
const FEW = 40;
const SAMPLES = 20_000;

export class Contents {
  /** Its numbers, if it has one channel and the page can read them. */
  map;
  /** How it looks, if the browser or the server can draw it. */
  picture;
  #lossy;
  #colours;

  /** The server draws a picture only for a GANHopper model, so `hopper` names one if any. */
  static async read(file, hopper, signal) {
    const contents = new Contents();
    contents.#lossy = LOSSY.test(text(await file.slice(0, 8).arrayBuffer(), 0, 8));
    contents.map = await readMap(file);
    contents.picture = await browserPicture(file, { colorSpaceConversion: "none" });
    if (!contents.map && !contents.picture && hopper) {
      const encoding = contents.#lossy ? "jpeg" : "png";
      contents.picture = await serverPicture(file, hopper, encoding, signal).catch(() => null);
    }
    return contents;
  }

  /** Gives [type, reason]. `classes` is the model's categorical modality, if it has one. */
  guess(classes) {
    const { map, picture } = this;
    if (this.#lossy) return ["image", "its format is one for photos"];
    if (!map && !picture) return ["metric", "this page cannot look inside it"];
    const few = Math.max(FEW, (classes?.classes.length ?? 0) + 1);
    const levels = levelsOf(map ?? this.#pixels);
    if (map && !map.palette) {
      const isId = (level) => Number.isInteger(level) && level <= UNLABELLED;
      if (levels.length <= few && levels.every(isId)) {
        return ["categorical", "it holds a few small whole numbers"];
      }
      const kind = map.type[0] === "f" ? "floats" : "integers";
      return ["metric", `it holds one channel of ${8 * map.type.slice(1)}-bit ${kind}`];
    }
    if (levels.length <= few) return ["categorical", "it has a few flat colours"];
    const grey = !map && levels.every((colour) => colour % GREY_STEP === 0);
    return grey ? ["metric", "it is grey"] : ["image", "it has many colours"];
  }

  /** A map of class ids, if there is one to show. As on the server, the model's colours decide. */
  labels({ colours }) {
    const { map, picture } = this;
    if (map ? !map.palette : !picture || this.#lossy) return map;
    const source = map ?? this.#pixels;
    const colourOf = (value) => (map ? map.palette[value] : value);
    const used = [...new Set(source.values)].map(colourOf);
    const own = new Map([[WHITE, UNLABELLED], ...colours.map((each, id) => [packed(each), id])]);
    const greys = new Map([[WHITE, UNLABELLED], ...colours.map((_, id) => [id * GREY_STEP, id])]);
    const ids = [own, greys].find((table) => used.every((colour) => table.has(colour)));
    // Many tools show the indices 0 and 1 as black and white.
    if (!ids || (map && used.every((colour) => colour === BLACK || colour === WHITE))) return map;
    return { ...source, values: source.values.map((value) => ids.get(colourOf(value))) };
  }

  /** The picture as a map of packed colours, shrunk without blending any. */
  get #pixels() {
    if (this.#colours) return this.#colours;
    const [width, height] = screenSize(this.picture.width, this.picture.height);
    const context = element("canvas", { width, height }).getContext("2d");
    context.imageSmoothingEnabled = false;
    context.fillStyle = "white"; // which is unlabelled, as a transparent pixel is
    context.fillRect(0, 0, width, height);
    context.drawImage(this.picture, 0, 0, width, height);
    const bytes = new DataView(context.getImageData(0, 0, width, height).data.buffer);
    const values = new Int32Array(width * height).map((_, at) => bytes.getUint32(4 * at) >>> 8);
    return (this.#colours = { width, height, channels: 1, values });
  }
}

/** The different values in a sample of a map. */
function levelsOf({ values }) {
  const levels = new Set();
  const stride = Math.ceil(values.length / SAMPLES) | 1; // odd, so as not to keep to a few columns
  for (let at = 0; at < values.length; at += stride) levels.add(values[at]);
  return [...levels];
}
