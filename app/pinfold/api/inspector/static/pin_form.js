// The pin form: shows a pin's size as it is typed, and sends it without leaving the page, so that nothing is lost.
import { load, update } from "./documents.js";

const TYPING_PAUSE = 400; // milliseconds
const NO_ANSWER = "The gateway did not answer. What you typed is still here, so try again.";
const TYPED_SINCE = "Saved as it was when you pressed the button. What you typed since is not saved yet.";

export function improvePinForm(form) {
  const { text, tenant, back } = form.elements;
  const draft = ["draft", tenant.value, form.action, location.pathname].join(" ");
  const typed = [...form.elements].filter((field) => field.matches("textarea, select, input:not([type=hidden], [type=password])"));
  const openedAt = form.elements.version?.value;
  const values = () => typed.map((field) => (field.type === "radio" ? field.checked : field.value));
  let sending = false;
  let timer;

  function complain(message, where = "problem", tone = "bad") {
    const notice = Object.assign(document.createElement("p"), { className: `notice ${tone}`, textContent: message });
    form.querySelector(`#${where}`).replaceChildren(notice);
  }

  // The server says the same, but cannot hand back a text of any length.
  function tooLong() {
    const [length, limit] = [[...text.value].length, Number(text.dataset.limit)];
    return length > limit && `The text has ${length.toLocaleString("en")} characters, and a pin may have ${limit.toLocaleString("en")}.`;
  }

  function post(intent) {
    const fields = new URLSearchParams(new FormData(form));
    fields.set("intent", intent);
    if (intent === "size") fields.delete("key");
    return load(form.action, fields);
  }

  function take(page, ids) {
    for (const id of ids) {
      const [old, fresh] = [document.getElementById(id), page.getElementById(id)];
      if (old && fresh) update(old, fresh);
    }
  }

  function keepDraft() {
    try {
      sessionStorage.setItem(draft, JSON.stringify({ values: values(), version: form.elements.version?.value }));
    } catch {
      sessionStorage.removeItem(draft); // too long to keep
    }
  }

  async function whileBusy(button, work) {
    const label = button.textContent;
    form.ariaBusy = button.ariaDisabled = true;
    button.textContent = button.value === "try" ? "Trying…" : "Saving…";
    const result = await work;
    form.ariaBusy = button.ariaDisabled = null;
    button.textContent = label;
    return result;
  }

  async function measure() {
    const measured = text.value;
    if (tooLong()) return complain(tooLong(), "size");
    if (!measured.trim()) return form.querySelector("#size").replaceChildren();
    const answer = await post("size").catch(() => null);
    if (answer?.status === 200 && measured === text.value) take(answer.response, ["size"]);
  }

  async function send(button) {
    if (tooLong()) return complain(tooLong());
    const [intent, sent] = [button.value, JSON.stringify(values())];
    const answer = await whileBusy(button, post(intent).catch(() => null));
    const typedSince = sent !== JSON.stringify(values());
    if (!answer) return complain(NO_ANSWER);
    const page = answer.response;
    if (page.getElementById("unsaved")) {
      showAnswer(page, intent);
      return typedSince && forgetVerdicts();
    }
    if (answer.status !== 200) return complain(page.querySelector("main p")?.textContent ?? NO_ANSWER);
    take(page, ["version"]);
    if (typedSince) {
      take(page, ["versions", "pin-list"]);
      keepDraft();
      return complain(TYPED_SINCE, "problem", "warning");
    }
    form.reset();
    // Going to an address that differs only in its fragment would load nothing.
    if (answer.responseURL === location.href.split("#")[0]) location.reload();
    else location.assign(back.value || answer.responseURL);
    return "leaving";
  }

  function showAnswer(page, intent) {
    const hasSize = page.querySelector("#size > *");
    take(page, ["problem", "actions", "version", ...(intent === "try" ? ["trial"] : []), ...(hasSize ? ["size"] : [])]);
    const wrong = form.elements[page.querySelector("[aria-invalid]")?.name];
    for (const field of typed) field.ariaInvalid = field === wrong || null;
    wrong?.closest("details")?.setAttribute("open", "");
    (wrong ?? form.elements.key)?.focus();
  }

  function forgetVerdicts() {
    form.querySelector("#trial").replaceChildren(); // it was of another guard or call
    form.querySelector("#force")?.remove(); // and this was consent to another pin
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (sending) return;
    sending = true;
    sending = (await send(event.submitter?.checkVisibility() ? event.submitter : form.querySelector("#save"))) === "leaving";
  };

  form.oninput = (event) => {
    if (!typed.includes(event.target)) return;
    clearTimeout(timer);
    timer = setTimeout(measure, TYPING_PAUSE);
    forgetVerdicts();
    keepDraft();
  };

  form.elements.sample_tool.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // it would save the pin
    form.querySelector("[value=try]").click();
  };

  form.onreset = () => {
    sessionStorage.removeItem(draft);
    for (const id of ["problem", "trial", "size"]) form.querySelector(`#${id}`).replaceChildren();
  };

  // The fields go back to the version that the page was opened at, but there may be a newer one by now.
  form.addEventListener("click", (event) => {
    if (event.target.id !== "discard" || !openedAt) return;
    form.elements.version.value = openedAt;
    form.reset();
    location.replace(form.action);
  });

  // A draft outlasts a reload or a look at another page, within this tab.
  const kept = JSON.parse(sessionStorage.getItem(draft));
  if (kept?.values.length !== typed.length) return;
  typed.forEach((field, index) => {
    const property = field.type === "radio" ? "checked" : "value";
    if (field[property] !== kept.values[index]) field.closest("details")?.setAttribute("open", "");
    field[property] = kept.values[index];
  });
  if (kept.version) form.elements.version.value = kept.version;
  measure();
}
