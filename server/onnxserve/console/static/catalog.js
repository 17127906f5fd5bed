// The models and their versions: the list at the side, the table, and which one the address names.

import { card, element, table } from "./dom.js";

const OVERVIEW = "#/";

const addressOf = ({ name, version }) => `#/${encodeURIComponent(name)}/${version}`;

/** The index calls both a failed and an unloaded version UNAVAILABLE. */
function stateOf({ state, reason }) {
  if (state !== "UNAVAILABLE") return state.toLowerCase();
  return reason === "unloaded" ? "unloaded" : "failed";
}

/** By name, and then newest first. Versions may be too long for a Number. */
export const versionsOf = (index) =>
  index
    .map((entry) => ({ ...entry, state: stateOf(entry) }))
    .sort((a, b) => a.name.localeCompare(b.name) || Number(BigInt(b.version) - BigInt(a.version)));

export const newestReady = (versions, name) =>
  versions.find((each) => each.name === name && each.state === "ready");

/** Undefined stands for the overview. With no address, a lone model opens by itself. */
export function chosen(versions, hash) {
  const [first] = versions;
  if (!hash && first && versions.every((each) => each.name === first.name)) {
    return newestReady(versions, first.name) ?? first;
  }
  return versions.find((each) => addressOf(each) === hash);
}

export const badge = (state) => element("span", { class: `state ${state}` }, state);

export function listItems(versions) {
  const item = (href, ...parts) => element("li", {}, element("a", { href }, parts));
  const own = versions.map((each) =>
    item(
      addressOf(each),
      element("bdi", { title: each.name }, each.name),
      element("small", {}, ` v${each.version} `),
      badge(each.state),
    ),
  );
  return [item(OVERVIEW, "All models"), ...own];
}

export function markCurrent(list, model) {
  const address = model ? addressOf(model) : OVERVIEW;
  for (const link of list.querySelectorAll("a")) {
    const isCurrent = link.getAttribute("href") === address;
    if (isCurrent && !link.ariaCurrent) reveal(link, list.closest("nav"));
    link.ariaCurrent = isCurrent ? "page" : null;
  }
}

/** scrollIntoView would move the page too. */
function reveal(link, pane) {
  const offset = link.offsetTop - pane.scrollTop;
  if (offset < 0 || offset + link.offsetHeight > pane.clientHeight) {
    pane.scrollTop = link.offsetTop - (pane.clientHeight - link.offsetHeight) / 2;
  }
}

export function versionTable(versions) {
  if (!versions.length) {
    return card("Versions", element("p", { class: "quiet" }, "The server has no models yet."));
  }
  const rows = versions.map((each) => [
    element("a", { href: addressOf(each) }, each.name),
    each.version,
    badge(each.state),
    each.state === "unloaded" ? "" : each.reason,
  ]);
  return card("Versions", table(["Model", "Version", "State", "Reason"], rows));
}
