// A text with its entities marked.

import { element } from "./dom.js";
import { count } from "./format.js";
import { bars, painter } from "./scores.js";

const MAX_BARS = 50;

export function markedText(text, entities) {
  const points = [...text]; // The offsets count code points, and a string's indices do not.
  const piece = (start, end) => points.slice(start, end).join("");
  const paint = painter();
  const parts = [];
  let done = 0;
  for (const { entity_group: label, start, end } of entities) {
    if (end <= done) continue; // Tokens that share a character each claim all of it.
    const mark = element("mark", {}, piece(Math.max(start, done), end), element("small", {}, label));
    parts.push(piece(done, start), paint(mark, label));
    done = end;
  }
  const scores = entities.map((each) => [piece(each.start, each.end), each.score, each.entity_group]);
  return [
    element("p", { class: "marked", dir: "auto" }, parts, piece(done)),
    bars(count(entities.length, "entity", "entities"), scores, MAX_BARS, paint),
  ];
}
