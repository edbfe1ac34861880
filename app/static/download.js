// One download, as a line that shows its progress and how it ended. Later runs do not disturb it.

import { send } from "./api.js";
import { save, template } from "./dom.js";

const megabytes = (bytes) => (bytes / 1e6).toFixed(bytes < 1e6 ? 2 : 1);

/** Adds a line to `list`, and saves the `blob` if there is one, or else the server's answer. */
export async function download(list, { request, blob, name }) {
  const line = template("download").firstElementChild;
  const [words, bar, cancel, retry] = line.children;
  const stop = new AbortController();
  for (const old of list.querySelectorAll(".saved, .cancelled")) old.remove();
  list.append(line);
  cancel.onclick = () => stop.abort();
  retry.onclick = () => {
    line.remove();
    download(list, { request, name });
  };
  const progress = (received, total) => {
    if (total) bar.value = received / total;
    const amounts = total ? [received, total] : [received];
    words.textContent = `${name}: ${amounts.map(megabytes).join(" of ")} MB`;
  };

  words.textContent = `Making ${name}…`;
  line.scrollIntoView({ block: "nearest" });
  try {
    save(blob ?? (await receive(await send(request, stop.signal), progress)), name);
    line.className = "saved";
    words.textContent = `Saved ${name}.`;
  } catch (error) {
    const { aborted } = stop.signal;
    line.className = aborted ? "cancelled" : "failed";
    words.textContent = `${name} was not saved: ${aborted ? "you cancelled it" : error.message}.`;
    retry.hidden = false;
    if (!aborted) line.scrollIntoView({ block: "nearest" });
  }
  bar.hidden = cancel.hidden = true;
}

async function receive(response, progress) {
  const { headers, body } = response;
  const reader = body.getReader();
  const parts = [];
  for (let received = 0; ; ) {
    const { value, done } = await reader.read().catch(() => {
      throw new Error("the connection was lost");
    });
    if (done) return new Blob(parts, { type: headers.get("Content-Type") ?? "" });
    parts.push(value);
    progress((received += value.length), Number(headers.get("Content-Length")));
  }
}
