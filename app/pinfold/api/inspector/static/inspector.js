// Conveniences only: every page works without them. Text reaches the page as text, or as a document that the server wrote.
import { load } from "./documents.js";
import { placeInView, returnTo, watch } from "./live.js";
import { improvePinForm } from "./pin_form.js";

async function openOriginal(link) {
  const original = (await load(link.href).catch(() => null))?.response.getElementById("original");
  if (!original) return location.assign(link.href);
  const dialog = document.createElement("dialog");
  const close = Object.assign(document.createElement("button"), { textContent: "Close", className: "small" });
  close.onclick = () => dialog.close();
  dialog.onclick = (event) => event.target === dialog && dialog.close();
  dialog.onclose = () => dialog.remove();
  dialog.ariaLabel = "The original message";
  original.tabIndex = 0;
  dialog.append(original, close);
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("#here")?.scrollIntoView({ block: "center" });
}

function expand(button, open) {
  button.dataset.label ??= button.textContent;
  button.textContent = open ? "Show less" : button.dataset.label;
  button.ariaExpanded = open;
  button.previousElementSibling.classList.toggle("long", !open);
  setTabStops(button, open);
}

// While a text is clamped, its button is the one stop for the Tab key. A fold's list of originals waits with it.
function setTabStops(button, open) {
  const pair = button.closest(".pair");
  const scope = pair.querySelector(".folded-line") ? pair : button.previousElementSibling;
  for (const stop of scope.querySelectorAll("a, summary, .scrolls")) stop.tabIndex = open ? 0 : -1;
}

function expandAll(button) {
  const open = button.textContent === "Expand all";
  button.textContent = open ? "Collapse all" : "Expand all";
  document.querySelectorAll(".run, .to details").forEach((details) => (details.open = open));
  document.querySelectorAll("[data-expands]").forEach((each) => expand(each, open));
}

// Each of a plot's points is a link and a read-out. They are read at each use, as a live page adds to them.
function followPlot(plot) {
  const points = () => JSON.parse(plot.dataset.points);
  const [chart, cursor, readout] = [".chart", ".cursor", ".readout"].map((name) => plot.querySelector(name));
  let place = Infinity;

  function show(wanted) {
    const all = points();
    place = Math.max(0, Math.min(wanted, all.length - 1));
    const share = (place + 0.5) / all.length;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${100 * share}%`);
    readout.textContent = all[place][1];
    readout.style.left = `${100 * share}%`;
    readout.classList.toggle("flipped", share > 0.5);
    readout.hidden = false;
  }
  function point(event) {
    const box = chart.getBoundingClientRect();
    show(Math.floor(((event.clientX - box.left) / box.width) * points().length));
  }
  const open = () => location.assign(points()[place][0]);

  plot.onpointermove = point;
  plot.onclick = (event) => (point(event), open());
  plot.onfocus = () => show(place);
  plot.onblur = plot.onpointerleave = () => (readout.hidden = true);
  plot.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
    if (event.key === "Enter") open();
    if (step && !event.altKey && !event.metaKey) {
      event.preventDefault();
      show(place + step);
    }
  };
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-opens], [data-expands], [data-expands-all]");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (target.matches("[data-opens]")) openOriginal(target);
  else if (target.matches("[data-expands]")) expand(target, target.ariaExpanded !== "true");
  else expandAll(target);
});

document.addEventListener("submit", (event) => {
  if (event.target.id === "sign-out") {
    onpagehide = null;
    sessionStorage.clear();
  }
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.metaKey || (event.ctrlKey && !event.altKey) || event.target.closest("input, textarea, select, dialog")) return;
  const target = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === event.key);
  if (!target) return;
  event.preventDefault();
  target.matches("a") ? target.click() : target.focus();
});

// Also after a live page has changed, which may have brought these parts.
function setUp() {
  document.querySelectorAll(".plot").forEach((plot) => plot.onclick || followPlot(plot));
  document.querySelectorAll(".pin-form").forEach((form) => form.onsubmit || improvePinForm(form));
}

// No page is cached, so Back loads it anew: with newer rows, and with all that was open closed again.
const PLACE = `place ${location.pathname}${location.search}`;
const sections = () => [...document.querySelectorAll("main details")];
const clamps = () => [...document.querySelectorAll("[data-expands]")];

onpagehide = () => {
  const left = {
    place: placeInView(),
    url: document.getElementById("live")?.dataset.url,
    open: sections().map((details) => details.open),
    expanded: clamps().map((button) => button.ariaExpanded === "true"),
  };
  sessionStorage.setItem(PLACE, JSON.stringify(left));
};

function reopen({ place, open, expanded }) {
  sections().forEach((details, index) => (details.open ||= open[index]));
  clamps().forEach((button, index) => expanded[index] && expand(button, true));
  returnTo(place);
}

setUp();
clamps().forEach((button) => setTabStops(button, false));
const cameBack = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
const left = cameBack && JSON.parse(sessionStorage.getItem(PLACE));
const complete = watch(setUp, left?.url);
if (left) {
  reopen(left);
  // The browser's own guess comes with the load event, and knows nothing of what was open or has been added.
  const loaded = new Promise((resolve) => addEventListener("pageshow", resolve));
  Promise.all([complete, loaded]).then(() => reopen(left));
} else if (!location.hash) {
  (document.querySelector(".to mark.hit") ?? document.querySelector(".sides .hit"))?.scrollIntoView({ block: "center" });
}
