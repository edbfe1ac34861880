// The curl line for a request, and the card that shows it.

import { urlOf } from "./api.js";
import { save, template } from "./dom.js";
import { currentKey } from "./key.js";

const quoted = (word) => (/^[\w@=./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** A sample is piped in, since it is not on the user's disk. A bare dash is standard input. */
const pathOf = ({ name, url }) => (url ? "-" : name.replace(/^-$/, "./-"));

/** Unless it is in double quotes, a name's commas and semicolons have a meaning to -F. */
function formField(field, file) {
  const path = pathOf(file);
  const plain = /^[\w./-]+$/.test(path) ? path : `"${path.replace(/["\\]/g, "\\$&")}"`;
  return `-F ${quoted(`${field}=@${plain}`)}`;
}

/** With --fail, an error gives a status that is not 0, and is not saved as if it were a picture. */
function curlLine(request, output) {
  const { file, second } = request;
  return [
    ...(file.url ? [`curl --fail -sS ${quoted(file.url)} |`] : []),
    "curl --fail -sS",
    ...(currentKey() ? ['-H "Authorization: Bearer $HOPMIX_API_KEY"'] : []),
    ...(second
      ? [formField("image", file), formField(second.field, second.file)]
      : [`--data-binary ${quoted(`@${pathOf(file)}`)}`]),
    quoted(urlOf(request)),
    `-o ${quoted(output)}`,
  ].join(" ");
}

export class Command {
  #card = template("command").firstElementChild;
  #line = this.#card.querySelector("pre");
  #copy = this.#card.querySelector(".copy");
  #file;

  constructor(parent) {
    parent.append(this.#card);
    this.#card.querySelector(".keep").onclick = () => save(this.#file, this.#file.name);
    this.#copy.onclick = async () => {
      try {
        await navigator.clipboard.writeText(this.#line.textContent);
        this.#copy.textContent = "Copied";
      } catch {
        // A page served over plain HTTP from another machine has no clipboard.
        getSelection().selectAllChildren(this.#line);
        this.#copy.textContent = "Selected";
      }
    };
  }

  show({ request, name }) {
    this.#file = request.file;
    this.#line.textContent = curlLine(request, name);
    const own = [request.file, request.second?.file].filter((file) => file && !file.url);
    const needs = `Run it in the folder that holds ${own.map((file) => file.name).join(" and ")}.`;
    this.#card.querySelector(".hint").textContent = `It saves ${name}. ${own.length ? needs : ""}`;
    this.#copy.textContent = "Copy";
    this.#card.inert = false;
  }

  hide() {
    this.#card.inert = true;
  }
}
