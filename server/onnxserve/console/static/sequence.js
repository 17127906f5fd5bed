// For a model with state: makes the requests of the try-it panel the steps of one sequence.

import { element } from "./dom.js";

/** A request with these is a whole sequence, so copied code can be run any number of times. */
export const ONE_STEP = { "x-sequence-id": "2147483647", "x-sequence-start": "true", "x-sequence-end": "true" };

export function sequenceBar() {
  const place = element("span", { class: "quiet" });
  const again = element("button", { type: "button" }, "New sequence");
  let id, count;

  function begin() {
    // A model may take the id as an int32. This is far from those that callers count up to.
    id = 2 ** 30 + (crypto.getRandomValues(new Uint32Array(1))[0] % (2 ** 30 - 1));
    count = 0;
    advance();
  }

  function advance() {
    place.textContent = `The model keeps state. The next request is step ${++count} of a sequence.`;
  }

  /** A reply may come after a new sequence has begun, and then says nothing about that. */
  function nextStep() {
    const headers = { "x-sequence-id": id, "x-sequence-start": count === 1, "x-sequence-step": count };
    return { headers, noteCounted: () => headers["x-sequence-id"] === id && advance() };
  }

  again.onclick = begin;
  begin();
  return { node: element("div", { class: "bar" }, place, again), nextStep };
}
