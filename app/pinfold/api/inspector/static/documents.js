// Fetches the server's pages, and brings a part of the open page into line with one.

// XMLHttpRequest parses a page without an HTML sink, all of which the content security policy forbids.
export function load(url, form) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(form ? "POST" : "GET", url);
    request.responseType = "document";
    request.onload = () => (request.response ? resolve(request) : reject(new Error("not a page")));
    request.onerror = reject;
    request.send(form);
  });
}

// Changes only what differs, so that focus, selections, typed text and open sections stay as the reader left them.
// Children are matched by id, else by order. An element with `data-own` is not the server's to change.
export function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-own") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const unmatched = Map.groupBy(old.childNodes, kindOf);
  const pairs = [...fresh.childNodes].map((child) => [unmatched.get(kindOf(child))?.shift(), child]);
  [...unmatched.values()].flat().forEach((child) => child.remove());
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    // Moving an element would take its focus away, so the text between elements gives way instead.
    while (kept && next !== kept && next?.nodeType === Node.TEXT_NODE) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (kept) update(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

const kindOf = (node) => `${node.nodeName}#${node.id ?? ""}`;
