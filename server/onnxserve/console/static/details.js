// What a version's metadata says.

import { card, element, table } from "./dom.js";
import { count, shortened } from "./format.js";

const MAX_NAMES = 12;
const MAX_UNFOLDED_CHARACTERS = 200;

export function details({ signature, session, batching, placement, text, properties }) {
  const { task, origins, ...textSettings } = text;
  const running = {
    Providers: session.execution_providers.join(", "),
    Batching: [
      element("strong", {}, batching.active ? "Requests are merged" : "Requests run alone"),
      element("div", { class: "quiet" }, batching.reason),
    ],
    Placement: [
      element("strong", {}, placement.kind === "process" ? "In a model process" : "In each worker"),
      element("div", { class: "quiet" }, placement.reason),
    ],
    Pool: `${count(session.sessions, "session")}, ${count(session.concurrency, "run")} at once`,
    Threads: `${session.intra_op_num_threads} for each run`,
  };
  if (task) {
    const settings = Object.entries(textSettings).map(
      ([key, value]) => `${key} ${JSON.stringify(value)}${origins[key] ? ` (${origins[key]})` : ""}`,
    );
    running.Text = [element("strong", {}, task), element("div", { class: "quiet" }, settings.join(", "))];
  }
  const own = Object.entries(properties).map(([key, value]) => [key, folded(value)]);
  return [
    card("Signature", values("Input", signature.inputs), values("Output", signature.outputs)),
    card("Runtime", facts(Object.entries(running))),
    own.length > 0 && card("Properties", facts(own)),
  ];
}

function values(kind, specs) {
  const rows = specs.map((spec) => [
    [
      element("code", {}, spec.name),
      spec.optional && element("small", { class: "quiet" }, " optional"),
      names(spec.features ?? spec.labels ?? []),
    ],
    element("code", { class: "type" }, spec.type),
  ]);
  return rows.length > 0 && table([kind, "Type"], rows);
}

function names(all) {
  const rest = all.length > MAX_NAMES ? ` and ${all.length - MAX_NAMES} more` : "";
  return all.length > 0 && element("div", { class: "quiet" }, all.slice(0, MAX_NAMES).join(", "), rest);
}

const facts = (pairs) =>
  element("dl", {}, pairs.map(([key, value]) => [element("dt", {}, key), element("dd", {}, value)]));

function folded(text) {
  if (text.length <= MAX_UNFOLDED_CHARACTERS) return text;
  const summary = element("summary", {}, `${text.slice(0, MAX_UNFOLDED_CHARACTERS / 2)}…`);
  return element("details", {}, summary, shortened(text));
}
