// Keeps a page up to date. It asks for a small stamp, and loads the page anew only when that has changed.
import { load, update } from "./documents.js";

const PAUSE = 2000; // milliseconds
const REST = 5; // times as long as the last update took, so that a long audit leaves the gateway to its turns

// Resolves once the page is complete. With `url`, that is when it has the rows that it had when the reader left it.
export async function watch(afterUpdate, url) {
  const button = document.getElementById("live");
  if (!button) return;
  if (url && url !== button.dataset.url) Object.assign(button.dataset, { url, stamp: "" });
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
    const place = placeInView(); // not every browser holds the view still when something is added above it
    update(document.querySelector("main"), response.querySelector("main"));
    if (place.id) returnTo(place);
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
  if (button.dataset.stamp) setTimeout(poll, PAUSE);
  else await poll(); // without a stamp, the page came before it was complete
}

const top = (part) => part.getBoundingClientRect().top;

// Where the reader is: the row that they point at, or else the first part in view.
export function placeInView() {
  const inView = (part) => part.checkVisibility() && top(part) >= 0 && top(part) < innerHeight;
  const parts = scrollY > 0 ? [...document.querySelectorAll("main [id]")].filter(inView) : [];
  const anchor = parts.find((part) => part.matches("tr:is(:hover, :focus-within)")) ?? parts[0];
  return { scrollY, id: anchor?.id, top: anchor && top(anchor) };
}

export function returnTo(place) {
  const anchor = document.getElementById(place.id ?? "");
  scrollBy(0, anchor ? top(anchor) - place.top : place.scrollY - scrollY);
}
