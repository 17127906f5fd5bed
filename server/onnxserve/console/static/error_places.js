// Finds the place in a JSON body that the server's error speaks of.

import { TOKENS } from "./format.js";

/** `start` and `end` are indices into `body`, and `line` counts from 1. Null if it names no place. */
export function placeOf(message, body) {
  const span = byLineAndColumn(message, body) ?? byInput(message, body);
  return span && { ...span, line: body.slice(0, span.start).split("\n").length };
}

function byLineAndColumn(message, body) {
  const [, line, column] = /^malformed JSON at line (\d+), column (\d+)/.exec(message) ?? [];
  if (!line) return null;
  let start = body.split("\n", line - 1).reduce((sum, each) => sum + each.length + 1, 0);
  const next = (at) => at + (body.codePointAt(at) > 0xffff ? 2 : 1); // Columns count code points.
  for (let at = 1; at < column; at++) start = next(start);
  return { start, end: next(start) };
}

function byInput(message, body) {
  const [, name, rest] = /^(?:unknown )?input '(.*?)'([ ;:].*)/s.exec(message) ?? [];
  if (name === undefined) return null;
  const indices = (/ at ((?:\[\d+\])+)/.exec(rest)?.[1].match(/\d+/g) ?? []).map(Number);
  const [row = 0, ...within] = indices;
  const paths = [["inputs", name, ...indices], ["instances", row, name, ...within]];
  if (indices.length) paths.push(["inputs", ...indices], ["instances", ...indices]);
  return paths.reduce((found, path) => found ?? valueAt(path, body), null);
}

/** The first token of the value at a path of keys and indices, in JSON that is well formed. */
function valueAt(wanted, json) {
  const path = []; // Null stands for a key that is still to come.
  for (const { 0: token, index } of json.matchAll(TOKENS)) {
    const last = path.length - 1;
    if (token === ",") path[last] = typeof path[last] === "number" ? path[last] + 1 : null;
    else if (token === "]" || token === "}") path.pop();
    else if (path[last] === null) path[last] = JSON.parse(token);
    else if (token !== ":") {
      if (path.length === wanted.length && path.every((step, at) => step === wanted[at])) {
        return { start: index, end: index + token.length };
      }
      if (token === "[" || token === "{") path.push(token === "[" ? 0 : null);
    }
  }
  return null;
}
