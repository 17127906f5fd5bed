// The try-it panel: a request to edit, and its reply.

import { messageOf, send } from "./api.js";
import { codePanel } from "./code_panel.js";
import { card, choice, element } from "./dom.js";
import { examples } from "./examples.js";
import { bytes, duration, indented, shortened } from "./format.js";
import { scoreBars } from "./scores.js";

// Edits outlive the panel, which is rebuilt when another model is chosen or this one changes.
const drafts = new Map();
let sending;

export const cancelRequest = () => sending?.abort();

export function tryPanel(server, target, metadata, madeUp) {
  const forms = examples(target, metadata, madeUp);
  const editor = element("textarea", { "aria-label": "Request body", spellcheck: false });
  const [route, note] = [element("code"), element("p", { class: "quiet" })];
  const outcome = element("div", { class: "bar", role: "status", "aria-label": "Outcome" });
  const reply = element("div", { class: "reply" });
  const sender = element("button", { class: "primary", "aria-keyshortcuts": "Control+Enter" }, "Send");
  const reset = element("button", { type: "button" }, "Reset");
  const code = codePanel(server, target, () => ({ ...form, body: editor.value }));
  // A text route's body names the version itself.
  const draftKey = () => (form.isText ? `${target.name}/${target.version}` : target.name);
  let form;

  function open(name) {
    cancelRequest();
    form = forms[name];
    editor.value = drafts.get(draftKey()) ?? form.body;
    route.textContent = `POST ${form.path}`;
    note.textContent = form.note;
    outcome.replaceChildren();
    reply.replaceChildren(element("p", { class: "empty" }, "Send the request to see its reply."));
    code.update();
  }

  async function submit(event) {
    event.preventDefault();
    cancelRequest();
    const { signal } = (sending = new AbortController());
    const body = editor.value;
    const cancel = element("button", { type: "button" }, "Cancel");
    cancel.onclick = () => {
      sending.abort();
      outcome.replaceChildren(element("span", { class: "state" }, "Cancelled"));
      sender.focus();
    };
    outcome.replaceChildren(element("span", { class: "state loading" }, "Waiting"), cancel);
    reply.replaceChildren();
    try {
      showReply(body, await send(form.path, body, signal));
    } catch (error) {
      if (signal.aborted) return;
      outcome.replaceChildren(element("span", { class: "state failed" }, "No reply"));
      reply.replaceChildren(element("p", { class: "problem" }, error.message));
    }
  }

  function showReply(body, { status, text, ms }) {
    const isGood = status === 200;
    const size = bytes(new Blob([text]).size);
    outcome.replaceChildren(
      element("span", { class: `state ${isGood ? "ready" : "failed"}` }, `HTTP ${status}`),
      element("span", { class: "quiet" }, `${duration(ms)} round trip, ${size}, at ${new Date().toLocaleTimeString()}`),
    );
    if (!isGood) return reply.replaceChildren(element("p", { class: "problem" }, messageOf(text)));
    const listing = { tabindex: 0, role: "region", "aria-label": "Reply" };
    reply.replaceChildren(
      ...scoreBars(metadata.signature.outputs, body, text).filter(Boolean),
      element("pre", listing, shortened(indented(text))),
    );
  }

  const names = Object.keys(forms);
  const hint = element("span", { class: "quiet hint" }, "Ctrl+Enter sends");
  const request = element(
    "form",
    {},
    element("div", { class: "bar" }, route, names.length > 1 && choice("Form", names, open)),
    editor,
    note,
    element("div", { class: "bar" }, sender, reset, hint),
  );
  request.onsubmit = submit;
  editor.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit(event);
  };
  editor.oninput = () => {
    drafts.set(draftKey(), editor.value);
    code.update();
  };
  reset.onclick = () => {
    drafts.delete(draftKey());
    editor.value = form.body;
    code.update();
  };
  open(names[0]);
  const answer = element("div", { class: "answer" }, outcome, reply);
  return card("Try it", element("div", { class: "exchange" }, request, answer, code.node));
}
