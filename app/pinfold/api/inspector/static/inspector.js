// Conveniences only: every page works without them. Text reaches the page as text, or as a document that the server wrote.
"use strict";

// XMLHttpRequest parses a page without an HTML sink, all of which the content security policy forbids.
function load(url) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("GET", url);
    request.responseType = "document";
    request.onload = () => (request.response ? resolve(request.response) : reject(new Error("not a page")));
    request.onerror = reject;
    request.send();
  });
}

// A long conversation's page comes first, and its audit follows.
async function fillInAudit(link) {
  const late = document.querySelectorAll("[data-late]");
  const page = await load(link.href).catch(() => null);
  if (page?.getElementById("verdict")) {
    late.forEach((part) => part.replaceWith(page.getElementById(part.id)));
  } else {
    document.querySelector(".waiting").textContent = "The audit could not be loaded.";
  }
}

async function openOriginal(link) {
  const original = (await load(link.href).catch(() => null))?.getElementById("original");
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
}

function expandAll(button) {
  const open = button.textContent === "Expand all";
  button.textContent = open ? "Collapse all" : "Expand all";
  document.querySelectorAll(".run, .to details").forEach((details) => (details.open = open));
  document.querySelectorAll("[data-expands]").forEach((each) => expand(each, open));
}

function followChart(plot) {
  const points = JSON.parse(plot.dataset.points);
  const [chart, cursor, readout] = [".chart", ".cursor", ".readout"].map((name) => plot.querySelector(name));
  let place = points.length - 1;

  function show(wanted) {
    place = Math.max(0, Math.min(wanted, points.length - 1));
    const [, number, received, sent, cached, edits] = points[place];
    const share = (place + 0.5) / points.length;
    const sizes = Object.entries({ received, sent, cached }).filter(([, size]) => size !== null);
    const lines = sizes.map(([name, size]) => `${size.toLocaleString("en")} ${name}`);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${100 * share}%`);
    readout.textContent = [`Turn ${number}`, ...lines, edits].join("\n").trim();
    readout.style.left = `${100 * share}%`;
    readout.classList.toggle("flipped", share > 0.5);
    readout.hidden = false;
  }
  function point(event) {
    const box = chart.getBoundingClientRect();
    show(Math.floor(((event.clientX - box.left) / box.width) * points.length));
  }
  const open = () => location.assign(`/ui/turns/${encodeURIComponent(points[place][0])}`);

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

document.querySelectorAll(".plot").forEach(followChart);
document.querySelectorAll("[data-audit]").forEach(fillInAudit);
(document.querySelector(".to mark.hit") ?? document.querySelector(".sides .hit"))?.scrollIntoView({ block: "center" });
