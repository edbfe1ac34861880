// Loads the models, sets up a tab for each kind of them, and hands files to the one in view.

import { send } from "./api.js";
import { ARROWS } from "./dom.js";
import { HopsTab } from "./hops/tab.js";
import { ZeroPairTab } from "./zero-pair/tab.js";

const KINDS = [
  { kind: "ganhopper", id: "hops", Tab: HopsTab },
  { kind: "mixmatch", id: "zero-pair", Tab: ZeroPairTab },
];
const RETRY_MS = 1500;

const notice = document.getElementById("notice");

async function loadCards() {
  const [words, button] = notice.children;
  for (;;) {
    try {
      return await (await send({ path: "models" })).json();
    } catch (error) {
      if (error.status === 401) {
        words.textContent = "This server needs its key.";
        button.hidden = false;
        await new Promise((resolve) => (button.onclick = resolve));
        button.hidden = true;
      } else {
        words.textContent = `Not ready yet: ${error.message}. This page keeps trying.`;
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      }
    }
  }
}

/** Gives a function that returns the tab in view. */
function setUpTabs(cards) {
  const entries = KINDS.flatMap(({ kind, id, Tab }) => {
    const [button, root] = [`${id}-tab`, id].map((each) => document.getElementById(each));
    const own = cards.filter((card) => card.kind === kind);
    button.hidden = !own.length;
    return own.length ? [{ button, root, tab: new Tab(root, own, cards) }] : [];
  });
  const select = (chosen) => {
    for (const entry of entries) {
      entry.root.hidden = entry !== chosen;
      entry.button.ariaSelected = entry === chosen;
      entry.button.tabIndex = entry === chosen ? 0 : -1;
    }
    if (!chosen.seen) chosen.tab.run();
    chosen.seen = true;
  };
  entries.forEach((entry, index) => {
    entry.button.onclick = () => select(entry);
    entry.button.onkeydown = ({ key }) => {
      if (!ARROWS[key]?.[0]) return;
      const next = entries.at((index + ARROWS[key][0]) % entries.length);
      select(next);
      next.button.focus();
    };
  });
  select(entries[0]);
  addEventListener("beforeunload", (event) => {
    if (entries.some(({ tab }) => tab.holdsWork)) event.preventDefault();
  });
  document.querySelector("[role=tablist]").hidden = false;
  return () => entries.find(({ root }) => !root.hidden).tab;
}

function acceptFiles(open) {
  const take = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    open(files[0]);
  };
  const highlight = (on) => document.body.classList.toggle("dropping", on);
  addEventListener("paste", (event) => take(event, event.clipboardData));
  addEventListener("dragover", (event) => {
    if (highlight(event.dataTransfer.types.includes("Files"))) event.preventDefault();
  });
  addEventListener("dragleave", () => highlight(false));
  addEventListener("drop", (event) => {
    highlight(false);
    take(event, event.dataTransfer);
  });
}

const cards = await loadCards();
if (cards.length) {
  notice.hidden = true;
  const current = setUpTabs(cards);
  acceptFiles((file) => current().open(file));
} else {
  notice.firstElementChild.textContent = "This server has no models.";
}
