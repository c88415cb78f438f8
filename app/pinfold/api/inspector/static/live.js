// Keeps a page up to date. It asks for a small stamp, and loads the page anew only when that has changed.
import { load, update } from "./documents.js";

const PAUSE = 2000; // milliseconds
const REST = 5; // times as long as the last update took, so that a long audit leaves the gateway to its turns

export function watch(afterUpdate) {
  const button = document.getElementById("live");
  if (!button) return;
  let paused = false;

  function say(state) {
    button.firstElementChild.textContent = state;
    button.firstElementChild.className = state === "Live" ? "" : "stopped";
  }

  async function refresh() {
    const { url, watch, stamp } = button.dataset;
    if (stamp && stamp === (await (await fetch(watch)).text())) return;
    const { status, response } = await load(url);
    if (status !== 200 || response.body.dataset.tenant !== document.body.dataset.tenant) throw new Error("signed out");
    if (paused) return;
    keepingPlace(() => update(document.querySelector("main"), response.querySelector("main")));
    document.title = response.title;
    afterUpdate();
  }

  async function poll() {
    const began = performance.now();
    if (!paused && !document.hidden) {
      const state = await refresh().then(() => "Live", () => "Not updating");
      if (!paused) say(state);
    }
    if (button.isConnected) setTimeout(poll, Math.max(PAUSE, REST * (performance.now() - began)));
  }

  button.onclick = () => say((paused = !paused) ? "Paused" : "Live");
  setTimeout(poll, button.dataset.stamp ? PAUSE : 0); // without a stamp, the page came before it was complete
}

// Not every browser holds the view still when something is added above it.
function keepingPlace(change) {
  const top = (part) => part.getBoundingClientRect().top;
  const inView = (part) => part.checkVisibility() && top(part) >= 0 && top(part) < innerHeight;
  const parts = [...document.querySelectorAll("main [id]")].filter(inView);
  const anchor = scrollY > 0 && (parts.find((part) => part.matches("tr:is(:hover, :focus-within)")) ?? parts[0]);
  const before = anchor && top(anchor);
  change();
  if (anchor?.isConnected) scrollBy(0, top(anchor) - before);
}
