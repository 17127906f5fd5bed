// For a model with state: makes the requests of the try-it panel the steps of one sequence.

import { element } from "./dom.js";

/** A request with these is a whole sequence, so copied code can be run any number of times. */
export const ONE_STEP = { "x-sequence-id": "try", "x-sequence-start": "true", "x-sequence-end": "true" };

export function sequenceBar() {
  const place = element("span", { class: "quiet" });
  const again = element("button", { type: "button" }, "New sequence");
  let id, count;

  function begin() {
    id = `console-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
    count = 0;
    advance();
  }

  function advance() {
    place.textContent = `The model keeps state. The next request is step ${++count} of a sequence.`;
  }

  const headers = () => ({ "x-sequence-id": id, "x-sequence-start": count === 1, "x-sequence-step": count });
  again.onclick = begin;
  begin();
  return { node: element("div", { class: "bar" }, place, again), headers, advance };
}
