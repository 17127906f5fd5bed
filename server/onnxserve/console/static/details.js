// What a version's metadata says.

import { card, element, table } from "./dom.js";
import { count, shortened } from "./format.js";

const MAX_NAMES = 12;
const MAX_UNFOLDED_CHARACTERS = 200;

export function details({ kind, signature, session, batching, placement, takes, text, image, properties, state }) {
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
  if (state) running.State = state.states.map(({ input, output }) => `${input}, from ${output}`).join("; ") || "Controls only";
  if (kind !== "graph") {
    delete running.Providers;
    delete running.Threads;
    running.Pool = `Python code in ${count(session.sessions, "process", "processes")}, ${count(session.concurrency, "run")} at once`;
  }
  if (kind === "ensemble") {
    delete running.Pool;
    running.Batching = batching.reason;
    running.Steps = session.steps.map((step, at) => element("div", {}, `${at + 1}. ${step.model}, version ${step.version}`));
  }
  const { task, origins, reason, ...settings } = takes === "image" ? image : text;
  if (!task) running.Task = [element("strong", {}, "None"), element("div", { class: "quiet" }, reason)];
  const own = Object.entries(properties).map(([key, value]) => [key, folded(value)]);
  return [
    card("Signature", values("Input", signature.inputs), values("Output", signature.outputs)),
    card("Runtime", facts(Object.entries(running))),
    origins && card(task ? `Task: ${task}` : "Pictures", settingTable(settings, origins)),
    own.length > 0 && card("Properties", facts(own)),
  ];
}

function settingTable(settings, origins) {
  const rows = Object.entries(settings).map(([key, value]) => [
    element("code", {}, key),
    key === "labels" ? labelList(value) : element("code", { class: "type" }, settingText(key, value)),
    element("span", { class: "quiet" }, origins[key]),
  ]);
  return table(["Setting", "Value", "From"], rows);
}

function settingText(key, value) {
  if (key === "scale" && value > 0 && value < 1) return `1/${Number((1 / value).toPrecision(6))}`;
  if (Array.isArray(value)) return `[${value.map((each) => JSON.stringify(each)).join(", ")}]`;
  return /^\S+$/.test(value) && typeof value === "string" ? value : JSON.stringify(value);
}

function labelList(labels) {
  if (labels.length <= MAX_NAMES) return labels.join(", ") || "numbered";
  const numbered = labels.map((label, at) => `${at} ${label}`).join("\n");
  const listing = element("pre", { tabindex: 0 }, numbered);
  return element("details", {}, element("summary", {}, count(labels.length, "label")), listing);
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
