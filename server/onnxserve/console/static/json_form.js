// The forms whose body is edited as JSON: tensors, and a text model's example.

import { modelPath, readJson } from "./api.js";
import { element } from "./dom.js";
import { drafted } from "./drafts.js";
import { placeOf } from "./error_places.js";
import { indented } from "./format.js";
import { scoreBars } from "./scores.js";

const USE_SAMPLES = "A request under `samples` in its config replaces them, with `publish: [samples]`.";

export function jsonForms(context) {
  const { target, metadata: { example, text } } = context;
  const route = { path: `/v1${modelPath(target)}:predict`, hasGrpcTwin: true };
  const isOfTensors = example?.path.endsWith(":predict");
  const Tensors = () => jsonForm(context, route, () => (isOfTensors ? given(example.body) : madeUp(target)));
  if (!text.task) return { Tensors };
  // OpenAI's and Cohere's routes have the model in the body, and the task's has it in the path.
  const body = JSON.parse(example.body);
  const path = body.model ? example.path : modelPath(target);
  body.model &&= target.version ? `${target.name}:${target.version}` : target.name;
  return { JSON: () => jsonForm(context, { path }, () => given(JSON.stringify(body))), Tensors };
}

function jsonForm(context, route, fetchExample) {
  const editor = element("textarea", { "aria-label": "Request body", spellcheck: false });
  const note = element("p", { class: "quiet" });
  const key = route.hasGrpcTwin ? "tensors" : "json";
  const forget = drafted(context, key, editor, "");
  let filling = fill();

  async function fill() {
    const example = await fetchExample();
    if (!context.drafts.has(key)) editor.value = example.body;
    note.textContent = example.note;
  }

  function lead({ body }, message) {
    const place = placeOf(message, body);
    if (!place) return null;
    const button = element("button", { type: "button" }, `Go to line ${place.line}`);
    button.onclick = () => {
      editor.setSelectionRange(place.start, place.start); // A browser scrolls only to a caret.
      editor.focus();
      editor.setSelectionRange(place.start, place.end);
    };
    return element("div", { class: "bar" }, button);
  }

  return {
    node: element("div", { class: "fields" }, editor, note),
    path: route.path,
    lead,
    async call() {
      await filling;
      return { ...route, body: editor.value };
    },
    drawn: ({ body }, reply) => scoreBars(context.metadata.signature.outputs, body, reply),
    reset() {
      forget();
      filling = fill();
    },
  };
}

const given = (body) => ({ body: indented(body), note: "" });

/** It can be megabytes long, so it is fetched only when its form is opened. */
async function madeUp(target) {
  try {
    const request = await readJson(`/ui/api${modelPath(target)}/made-up-request`);
    return { body: request.body, note: noteOn(request) };
  } catch (error) {
    return { body: "", note: `No example came (${error.message}). Reset asks again.` };
  }
}

function noteOn({ unfilled, works }) {
  if (unfilled.length) return "An input cannot be filled in here, so put it in the place of the dots.";
  return `These values are made up from the signature${works ? "" : ", so the model may refuse them"}. ${USE_SAMPLES}`;
}
