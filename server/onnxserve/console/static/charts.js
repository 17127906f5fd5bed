// The five live charts.

import { element, shape } from "./dom.js";
import { number } from "./format.js";
import { WINDOW_MS } from "./metrics.js";

const SIZE = 100;
const MIN_SPAN_MS = 20_000;
const CHARTS = [
  { title: "Requests a second", keys: ["requests"] },
  { title: "Latency in ms", keys: ["p50", "p95", "p99"] },
  { title: "Errors a second", keys: ["errors"] },
  { title: "Queue depth", keys: ["queued"] },
  { title: "Rows a batch", keys: ["rows"] },
];

/** Fills `parent`, and returns the function that draws points there. */
export function charts(parent) {
  const drawers = CHARTS.map((each) => chart(parent, each));
  return (points) => drawers.forEach((draw) => draw(points));
}

function chart(parent, { title, keys }) {
  const values = keys.map((key) => element("b", { "data-series": key }));
  const legend = keys.map((key, at) =>
    element("span", {}, keys.length > 1 && element("small", { class: key }, key), values[at]),
  );
  const box = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img" };
  const plot = shape("svg", box);
  const [top, span] = [element("span"), element("span")];
  const caption = element("figcaption", {}, title);
  const parts = [element("div", { class: "values" }, legend), plot];
  const axes = element("div", { class: "axes" }, span, top);
  parent.append(element("figure", { class: "card" }, caption, parts, axes));

  return (points) => {
    const now = points.at(-1)?.time ?? 0;
    const spanMs = Math.min(WINDOW_MS, Math.max(MIN_SPAN_MS, now - (points[0]?.time ?? 0)));
    const peak = Math.max(0, ...points.flatMap((point) => keys.map((key) => point[key] ?? 0)));
    const x = (point) => (SIZE * (1 - (now - point.time) / spanMs)).toFixed(2);
    const y = (value) => (SIZE * (1 - value / (peak * 1.1 || 1))).toFixed(2);
    const traces = keys.map((key) => {
      const runs = unbroken(points, key).map((run) => run.map((each) => [x(each), y(each[key])]));
      return trace(key, runs, keys.length === 1);
    });
    plot.replaceChildren(...traces.reverse());
    plot.setAttribute("aria-label", `${title}, with a peak of ${number(peak)}`);
    keys.forEach((key, at) => {
      const value = points.at(-1)?.[key] ?? null;
      values[at].textContent = value === null ? "–" : number(value);
    });
    span.textContent = `last ${Math.round(spanMs / 1000)} s`;
    top.textContent = peak ? `peak ${number(peak)}` : "";
  };
}

/** With no requests there is no latency, and a line across the gap would invent one. */
function unbroken(points, key) {
  const runs = [[]];
  for (const point of points) {
    if ((point[key] ?? null) === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

function trace(key, runs, isFilled) {
  const path = (kind, piece) => shape("path", { class: kind, d: runs.map(piece).join("") });
  const dot = (run) => (run.length === 1 ? `M${run[0]}h0` : "");
  return shape(
    "g",
    { class: key },
    isFilled && path("area", (run) => `M${run[0][0]},${SIZE}L${run.join("L")}V${SIZE}Z`),
    path("line", (run) => `M${run.join("L")}`),
    path("line dot", dot),
  );
}
