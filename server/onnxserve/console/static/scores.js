// Finds the class scores in a reply, and draws them as bars.

import { element } from "./dom.js";
import { count } from "./format.js";

const MAX_ROWS = 4;
const MAX_BARS = 8;
const MAX_LABELS = 50;
const FIRST_HUE = 255;
const GOLDEN_ANGLE = 137.5;

const isObject = (value) => value instanceof Object && !Array.isArray(value);
const isNumber = (item) => Number.isFinite(item) || ["NaN", "Infinity", "-Infinity"].includes(item);
const isNumbers = (value) => Array.isArray(value) && value.every(isNumber);

function parsed(json) {
  try {
    return JSON.parse(json);
  } catch {
    return null; // The server reads more than JSON: a bare NaN, for one.
  }
}

export function scoreBars(outputs, requestText, replyText) {
  const [request, reply] = [parsed(requestText), parsed(replyText)];
  if (reply?.results) return [bars("relevance", reply.results.map((each) => ranked(each, request)))];
  const filter = [request?.output_filter ?? request?.outputFilter ?? []].flat();
  const sent = outputs.filter((spec) => !filter.length || filter.includes(spec.name));
  return sent.flatMap((spec) => {
    const rows = rowsOf(reply, (item) => (sent.length === 1 ? item : item?.[spec.name]));
    return rows.slice(0, MAX_ROWS).map((row, at) => {
      const title = rows.length > 1 ? `${spec.name}, row ${at + 1} of ${rows.length}` : spec.name;
      const scores = scoresOf(spec, row);
      return scores && bars(title, scores);
    });
  });
}

function ranked({ index, relevance_score }, request) {
  const document = request?.documents?.[index];
  return [document?.text ?? (document || `document ${index}`), relevance_score];
}

function rowsOf(reply, own) {
  if (reply?.predictions) return reply.predictions.map(own);
  const whole = own(reply?.outputs);
  return Array.isArray(whole) && !isNumbers(whole) ? whole : [whole];
}

/** [class, score] pairs. Without labels, only floats that read as probabilities are scores. */
function scoresOf({ labels, element_type: type }, row) {
  if (isObject(row)) return isNumbers(Object.values(row)) && Object.entries(row);
  if (!isNumbers(row) || !type?.includes("float")) return null;
  if (labels?.length === row.length) return row.map((score, at) => [labels[at], score]);
  const sum = row.reduce((total, score) => total + score, 0);
  const isDistribution = row.length > 1 && Math.abs(sum - 1) < 0.01 && row.every((p) => p >= 0);
  return isDistribution && row.map((score, at) => [`class ${at}`, score]);
}

/** Gives a function that colours a node by its kind, with hues that lie far apart. */
export function painter() {
  const hues = new Map();
  return (node, kind) => {
    if (!hues.has(kind)) hues.set(kind, FIRST_HUE + GOLDEN_ANGLE * hues.size);
    node.style.setProperty("--hue", hues.get(kind));
    node.classList.add("painted");
    return node;
  };
}

export const labelBars = (labels) => bars("Labels", labels.map(({ label, score }) => [label, score]), MAX_LABELS);

/** The best `limit` of `all`, which holds [label, score], and a kind if there is a `paint`. */
export function bars(title, all, limit = MAX_BARS, paint = (node) => node) {
  const scores = all.filter(([, score]) => Number.isFinite(score));
  const best = scores.sort((a, b) => b[1] - a[1]).slice(0, limit);
  // Probabilities fill their share of the track; logits are spread over it.
  const [low, high] = [Math.min(0, scores.at(-1)?.[1]), Math.max(1, best[0]?.[1])];
  const items = best.map(([label, score, kind]) => {
    const bar = paint(element("i"), kind);
    bar.style.width = `${(100 * (score - low)) / (high - low)}%`;
    const track = element("span", { class: "track" }, bar);
    return element("li", {}, element("bdi", {}, label), track, element("b", {}, Number(score).toFixed(4)));
  });
  const rest = scores.length - best.length;
  return element(
    "div",
    { class: "scores" },
    element("h3", {}, title),
    element("ol", {}, items),
    rest > 0 && element("p", { class: "quiet" }, `and ${count(rest, "lower score")}`),
  );
}
