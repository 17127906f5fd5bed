// A model's release: what each version gets, what would break callers, and how the shadow compares.

import { badge } from "./catalog.js";
import { card, element, table } from "./dom.js";
import { count, duration, number } from "./format.js";

const quiet = (text) => element("div", { class: "quiet" }, text);

/** Nothing for a model whose newest version simply takes all the traffic. */
export function releaseCards({ in_force: release, problem, versions, shadow }, shownAlready) {
  const warnings = versions.filter((each) => each.warning).map((each) => `Version ${each.version}: ${each.warning}`);
  const notes = [problem !== shownAlready && problem, ...warnings].filter(Boolean).map((text) => element("p", { class: "problem" }, text));
  const isSet = release.shadow !== null || Object.keys({ ...release.traffic, ...release.version_labels }).length > 0;
  if (!isSet && !notes.length) return null;
  const used = versions.filter((each) => each.traffic || each.is_shadow || each.labels.length).reverse();
  return [
    card("Release", notes, table(["Version", "State", "Traffic", "Labels"], used.map(versionRow))),
    release.shadow !== null && card("Shadow", comparisons(shadow)),
  ];
}

function versionRow({ version, state, traffic, is_shadow: isShadow, labels }) {
  const bar = element("i");
  bar.style.width = `${traffic}%`;
  const share = element("div", { class: "share" }, element("div", { class: "track" }, bar), `${number(traffic)}%`);
  return [version, badge(state), isShadow ? "shadow" : share, labels.join(", ")];
}

function comparisons(found) {
  if (!found.length) return quiet("No request has reached the shadow yet.");
  return table(["Versions", "Compared", "Different", "By how much", "Errors", "Mean run"], found.map(comparisonRow));
}

function comparisonRow(found) {
  const compared = found.same + found.different;
  const errors = Object.entries(found.errors).map(([word, many]) => `${many.toLocaleString("en")} ${word}`);
  return [
    `${found.version} against ${found.serving_version}`,
    [count(compared, "answer"), quiet(`${found.dropped.toLocaleString("en")} dropped`)],
    compared > 0 && [`${number((100 * found.different) / compared)}%`, quiet(Object.keys(found.differing_outputs).join(", "))],
    found.largest_difference !== null && [
      `${number(found.mean_difference)} on average`,
      quiet(`${number(found.largest_difference)} at most`),
    ],
    errors.join(", ") || "none",
    compared > 0 && [duration(found.shadow_run_ms), quiet(`against ${duration(found.serving_run_ms)}`)],
  ];
}
