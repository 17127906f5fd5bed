// The try-it panel: a request to edit, in one of the model's forms, and its reply.
//
// A form has a `node`, a `path`, `reset()` and `call()`, which gives the path and a `body` or a
// `file`. `drawn(call, replyText)` pictures a good reply, and `lead(call, message)`, if there is
// one, leads from an error to its place.

import { messageOf, send } from "./api.js";
import { codePanel } from "./code_panel.js";
import { card, choice, element } from "./dom.js";
import { draftsOf } from "./drafts.js";
import { copyButton, downloadButton } from "./exports.js";
import { bytes, duration, indented, shortened } from "./format.js";
import { jsonForms } from "./json_form.js";
import { pictureForms } from "./picture_form.js";
import { ONE_STEP, sequenceBar } from "./sequence.js";
import { textForms } from "./text_form.js";

let sending;

export const cancelRequest = () => sending?.abort();

/** `target` has a version only where calls must name one. */
export function tryPanel(server, target, metadata) {
  const drafts = draftsOf(target);
  const context = { target, metadata, drafts, changed, submit };
  const builders = { ...pictureForms(context), ...textForms(context), ...jsonForms(context) };
  const [route, fields] = [element("code"), element("div", { class: "fields" })];
  const outcome = element("div", { class: "bar", role: "status", "aria-label": "Outcome" });
  const reply = element("div", { class: "reply" });
  const answer = element("div", { class: "answer" }, outcome, reply);
  const sender = element("button", { class: "primary", "aria-keyshortcuts": "Control+Enter" }, "Send");
  const reset = element("button", { type: "button" }, "Reset");
  const sequence = metadata.has_state ? sequenceBar() : undefined;
  const code = codePanel({ ...server, headers: sequence ? ONE_STEP : {} }, target, () => form.call());
  let form;

  function changed() {
    code.update();
  }

  function open(name) {
    form = builders[name]();
    fields.replaceChildren(form.node);
    route.textContent = `POST ${form.path}`;
    startOver();
  }

  function startOver() {
    cancelRequest();
    outcome.replaceChildren();
    reply.replaceChildren(element("p", { class: "empty" }, "Send the request to see its reply."));
    code.update();
  }

  async function submit() {
    if (form.isReady?.() === false) return;
    cancelRequest();
    const { signal } = (sending = new AbortController());
    const cancel = element("button", { type: "button" }, "Cancel");
    cancel.onclick = () => {
      sending.abort();
      outcome.replaceChildren(element("span", { class: "state" }, "Cancelled"));
      sender.focus();
    };
    outcome.replaceChildren(element("span", { class: "state loading" }, "Waiting"), cancel);
    reply.replaceChildren();
    try {
      const call = await form.call();
      const step = sequence?.nextStep();
      const { status, text, ms } = await send(call.path, call.file ?? call.body, signal, step?.headers);
      if (status === 200) step?.noteCounted();
      const parts = status === 200 ? await goodReply(call, text) : badReply(call, messageOf(text));
      if (signal.aborted) return;
      const size = bytes(new Blob([text]).size);
      outcome.replaceChildren(
        element("span", { class: `state ${status === 200 ? "ready" : "failed"}` }, `HTTP ${status}`),
        element("span", { class: "quiet" }, `${duration(ms)} round trip, ${size}, at ${new Date().toLocaleTimeString()}`),
      );
      reply.replaceChildren(...parts.flat().filter(Boolean));
    } catch (error) {
      if (signal.aborted) return;
      outcome.replaceChildren(element("span", { class: "state failed" }, "No reply"));
      reply.replaceChildren(element("p", { class: "problem" }, error.message));
    }
    // On a narrow screen the reply lies below the request.
    if (answer.offsetTop > request.offsetTop) answer.scrollIntoView({ block: "nearest" });
  }

  async function goodReply(call, text) {
    const listing = { tabindex: 0, role: "region", "aria-label": "Reply" };
    const exports = [copyButton("Copy reply", () => text), downloadButton(`${target.name}-reply.json`, text)];
    return [
      await form.drawn(call, text),
      element("pre", listing, shortened(indented(text))),
      element("div", { class: "bar end" }, exports),
    ];
  }

  const badReply = (call, message) => [element("p", { class: "problem" }, message), form.lead?.(call, message)];

  const names = Object.keys(builders);
  const first = names.includes(drafts.get("form")) ? drafts.get("form") : names[0];
  const choose = (name) => {
    drafts.set("form", name);
    open(name);
  };
  const request = element(
    "form",
    {},
    element("div", { class: "bar" }, route, names.length > 1 && choice("Form", names, choose, first)),
    fields,
    sequence?.node,
    element("div", { class: "bar" }, sender, reset, element("span", { class: "quiet hint" }, "Ctrl+Enter sends")),
  );
  request.onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  request.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    request.requestSubmit();
  };
  reset.onclick = () => {
    form.reset();
    startOver();
  };
  open(first);
  return card("Try it", element("div", { class: "exchange" }, request, answer, code.node));
}
