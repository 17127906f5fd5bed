// The form of each text task: plain text in, and bars or marked text out.

import { modelPath } from "./api.js";
import { element } from "./dom.js";
import { drafted } from "./drafts.js";
import { markedText } from "./entities.js";
import { bars, labelBars } from "./scores.js";

const lines = (text) => text.split("\n").filter((line) => line.trim());

// `fields` gives each one's label, first value and rows. `inputs` takes their values.
const TASKS = {
  "text-classification": {
    name: "Text",
    fields: [["Text to classify", "A warm, funny film, and over too soon.", 6]],
    inputs: (text) => text,
    drawn: (_, [labels]) => labelBars(labels),
  },
  "token-classification": {
    name: "Text",
    fields: [["Text to search", "Ada Lovelace wrote to the Royal Society from London.", 6]],
    inputs: (text) => text,
    drawn: markedText,
  },
  embeddings: {
    name: "Compare",
    fields: [
      ["Sentence", "A cat sleeps on the sofa.", 2],
      ["Others, one on each line", "A kitten naps on the couch.\nA dog runs outside.\nPrices rose in May.", 5],
    ],
    inputs: (sentence, others) => ({ source_sentence: sentence, sentences: lines(others) }),
    drawn: ({ sentences }, scores) => passageBars("Cosine similarity", scores.map((score, at) => [sentences[at], score])),
  },
  rerank: {
    name: "Rank",
    fields: [
      ["Query", "What do pandas eat?", 2],
      ["Passages, one on each line", "Paris lies on the Seine.\nPandas live on bamboo.\nBears sleep in winter.", 5],
    ],
    inputs: (query, passages) => ({ query, texts: lines(passages) }),
    drawn: ({ texts }, ranks) => passageBars("Relevance", ranks.map(({ index, score }) => [texts[index], score])),
  },
};

function passageBars(title, scores) {
  const node = bars(title, scores, scores.length);
  node.classList.add("passages");
  return node;
}

export function textForms(context) {
  const task = TASKS[context.metadata.task];
  return task ? { [task.name]: () => textForm(context, task) } : {};
}

function textForm(context, { fields, inputs, drawn }) {
  const path = modelPath(context.target);
  const editors = fields.map(([, , rows]) => element("textarea", { class: "prose", dir: "auto", rows }));
  const resets = fields.map(([label, initial], at) => drafted(context, label, editors[at], initial));
  const labelled = fields.map(([label], at) => element("label", {}, element("span", {}, label), editors[at]));
  return {
    node: element("div", { class: "fields" }, labelled),
    path,
    call() {
      const given = inputs(...editors.map((editor) => editor.value));
      return { path, inputs: given, body: JSON.stringify({ inputs: given }) };
    },
    drawn: (call, reply) => drawn(call.inputs, JSON.parse(reply)),
    reset: () => resets.forEach((reset) => reset()),
  };
}
