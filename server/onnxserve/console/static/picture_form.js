// The form of each picture task: a file that is chosen, dropped or pasted, and sent as it is.

import { modelPath } from "./api.js";
import { element } from "./dom.js";
import { drafted } from "./drafts.js";
import { bytes, count, number } from "./format.js";
import { boxedPicture, canvasOf, decoded } from "./pictures.js";
import { labelBars } from "./scores.js";

const TASKS = {
  "image-classification": {
    parameter: () => ({ key: "top_k", label: "Labels", limits: { min: 1, placeholder: 5 } }),
    drawn: labelBars,
  },
  "object-detection": {
    parameter: ({ threshold }) => ({
      key: "threshold",
      label: "Threshold",
      limits: { min: 0, max: 1, step: "any", placeholder: threshold },
    }),
    drawn: async (objects, picture) => boxedPicture(await picture, objects),
  },
  "image-embeddings": { drawn: vectorSummary },
};

// One picture for all models, so that they are easy to compare.
let chosen = null;
let opened = null;

export function pictureForms(context) {
  const task = TASKS[context.metadata.task];
  return task ? { Picture: () => pictureForm(context, task) } : {};
}

function pictureForm(context, task) {
  const path = modelPath(context.target);
  const chooser = element("input", { type: "file", accept: "image/*", "aria-label": "Picture file" });
  const preview = element("span", { class: "preview" });
  const zone = element("label", { class: "drop" }, chooser, preview);
  const parameter = task.parameter?.(context.metadata.image);
  const field = parameter && element("input", { type: "number", ...parameter.limits });
  const resetField = parameter && drafted(context, parameter.key, field, "");

  async function showChosen() {
    const own = chosen;
    const prompt = `Choose, drop or paste ${own ? "another" : "a"} picture`;
    if (!own) return preview.replaceChildren(element("strong", {}, prompt), "JPEG, PNG, WebP, GIF, BMP or TIFF");
    const picture = await own.picture;
    if (own !== chosen) return;
    const size = picture ? `${picture.width} × ${picture.height}` : "which this browser cannot show";
    const facts = element("span", {}, element("bdi", {}, own.file.name), `, ${bytes(own.file.size)}, ${size}`);
    preview.replaceChildren(...(picture ? [canvasOf(picture)] : []), facts, element("strong", {}, prompt));
  }

  function take(file) {
    chosen = { file, picture: decoded(file) };
    showChosen();
    context.changed();
    chooser.form.requestSubmit();
  }

  chooser.onchange = () => {
    if (chooser.files.length) take(chooser.files[0]);
    chooser.value = ""; // So that the same file can be chosen again.
  };
  opened = { zone, take };
  showChosen();
  const setting = parameter && element("label", { class: "inline" }, element("span", {}, parameter.label), field);
  return {
    node: element("div", { class: "fields" }, zone, setting),
    path,
    isReady() {
      if (!chosen) chooser.click();
      return chosen !== null;
    },
    call() {
      const query = field?.value ? `?${parameter.key}=${field.valueAsNumber}` : "";
      return { ...chosen, path: path + query, fileName: chosen?.file.name ?? "picture.jpg" };
    },
    drawn: ({ picture }, reply) => task.drawn(JSON.parse(reply), picture),
    reset() {
      chosen = null;
      resetField?.();
      showChosen();
    },
  };
}

function vectorSummary(vector) {
  const length = Math.sqrt(vector.reduce((sum, value) => sum + value * value, 0));
  return element("p", {}, `A vector of ${count(vector.length, "number")}, with a length of ${number(length)}.`);
}

// Anywhere on the page will do: a file that missed the form would make the browser leave it.
function receive(event, transfer) {
  if (!opened?.zone.isConnected || !transfer.types.includes("Files")) return;
  event.preventDefault();
  opened.zone.classList.toggle("awaiting", event.type === "dragover");
  if (event.type !== "dragover" && transfer.files.length) opened.take(transfer.files[0]);
}

for (const type of ["dragover", "drop"]) addEventListener(type, (event) => receive(event, event.dataTransfer));
addEventListener("paste", (event) => receive(event, event.clipboardData));
addEventListener("dragleave", () => opened?.zone.classList.remove("awaiting"));
