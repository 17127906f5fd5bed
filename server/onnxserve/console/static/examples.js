// The requests that the try-it panel starts from.

import { modelPath, readJson } from "./api.js";
import { indented } from "./format.js";

const USE_SAMPLES = "A request under `samples` in its config replaces them, with `publish: [samples]`.";
let kept = {};

/** The server's made-up request, where the metadata has none with tensors. It can be megabytes long. */
export async function madeUpRequest(model, { example, text, fingerprint }) {
  if (example && !text.task) return null;
  const path = `/ui/api${modelPath(model)}/made-up-request`;
  const key = `${path} ${fingerprint}`;
  if (kept.key !== key) kept = { key, request: await readJson(path) };
  return kept.request;
}

/** By the name of their form. `target` has a version only where the call must name one. */
export function examples(target, { example, text }, madeUp) {
  const path = `/v1${modelPath(target)}:predict`;
  const Tensors = { path, ...(madeUp ? { body: madeUp.body, note: noteOn(madeUp) } : given(example.body)) };
  if (!text.task) return { Tensors };
  const model = target.version ? `${target.name}:${target.version}` : target.name;
  const body = JSON.stringify({ ...JSON.parse(example.body), model });
  return { Text: { path: example.path, isText: true, ...given(body) }, Tensors };
}

const given = (body) => ({ body: indented(body), note: "" });

function noteOn({ unfilled, works }) {
  if (unfilled.length) return "An input cannot be filled in here, so put it in the place of the dots.";
  return `These values are made up from the signature${works ? "" : ", so the model may refuse them"}. ${USE_SAMPLES}`;
}
