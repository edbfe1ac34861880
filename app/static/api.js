// Calls to the server. A request is { path, query, file, second }, which is all that curl needs.
// `second` is the { field, file } of another upload, which makes the body a form.

import { askForKey, currentKey } from "./key.js";

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** Relative to the page, which a proxy may serve under a prefix. Blank options are left out. */
export function urlOf({ path, query = {} }) {
  const given = Object.entries(query).filter(([, value]) => value);
  const url = new URL(path, document.baseURI);
  url.search = String(new URLSearchParams(given)).replaceAll("%2C", ",");
  return url.href;
}

export const withQuery = (request, more) => ({ ...request, query: { ...request.query, ...more } });

function bodyOf({ file, second }) {
  if (!second) return file;
  const form = new FormData();
  form.append("image", file);
  form.append(second.field, second.file);
  return form;
}

/** A successful response, after asking for the key if the server wants one. */
export async function send(request, signal) {
  const body = bodyOf(request);
  for (;;) {
    const headers = currentKey() ? { Authorization: `Bearer ${currentKey()}` } : {};
    const options = { method: body ? "POST" : "GET", body, headers, signal };
    const response = await fetch(urlOf(request), options).catch(() => {
      throw new Problem(0, "the server cannot be reached");
    });
    if (response.ok) return response;
    const { detail } = await response.json().catch(() => ({})); // a proxy's errors are not JSON
    if (response.status !== 401 || !(await askForKey())) {
      const { status, statusText } = response;
      throw new Problem(status, detail ?? `the server answered ${status} ${statusText}`);
    }
  }
}

/** One of the page's own files. It keeps its `url`, since it is not on the user's disk. */
export async function sample(name, signal) {
  const request = { path: `static/${name}` };
  const blob = await (await send(request, signal)).blob();
  return Object.assign(new File([blob], name, { type: blob.type }), { url: urlOf(request) });
}

/** The events of an NDJSON answer, up to its `done`. */
export async function* events(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem(0, "the connection was lost before the last frame");
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      signal.throwIfAborted(); // lines that were already read outlive an abort
      const event = JSON.parse(line);
      if (event.event === "error") throw new Problem(event.status, event.detail);
      yield event;
      if (event.event === "done") return;
    }
  }
}
