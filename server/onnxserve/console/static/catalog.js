// The models and their versions: the list at the side, the table, and which one the address names.

import { card, element, table } from "./dom.js";

const OVERVIEW = "#/";

// The newest ready version's address names none, so that a link and an open page follow updates.
export const addressOf = ({ name, version, isNewest }) =>
  `#/${encodeURIComponent(name)}${isNewest ? "" : `/${version}`}`;

/** The index calls both a failed and an unloaded version UNAVAILABLE. */
function stateOf({ state, reason }) {
  if (state !== "UNAVAILABLE") return state.toLowerCase();
  return reason === "unloaded" ? "unloaded" : "failed";
}

/** By name, and then newest first. Versions may be too long for a Number. */
export function versionsOf(index) {
  const namesSeenReady = new Set();
  return [...index]
    .sort((a, b) => a.name.localeCompare(b.name) || Number(BigInt(b.version) - BigInt(a.version)))
    .map((entry) => {
      const state = stateOf(entry);
      const isNewest = state === "ready" && !namesSeenReady.has(entry.name);
      if (isNewest) namesSeenReady.add(entry.name);
      if (entry.reason === "standby") return { ...entry, state, isNewest, isOnStandby: true, reason: "" };
      return { ...entry, state, isNewest, reason: state === "unloaded" ? whyUnloaded(entry, index) : entry.reason };
    });
}

/** Under a release, the version with the most traffic stands for its model, as the newest otherwise does. */
export function underRelease(versions, name, release) {
  const taking = release.versions.filter((each) => each.traffic > 0);
  if (!taking.length) return versions;
  const main = taking.reduce((most, each) => (each.traffic >= most.traffic ? each : most));
  const isSplit = taking.length > 1;
  return versions.map((each) => (each.name === name ? { ...each, isNewest: each.version === main.version, isSplit } : each));
}

/** The index gives no more than the word, so this goes by the model's other versions. */
function whyUnloaded({ name, version }, index) {
  const served = index.filter((each) => each.name === name && each.state === "READY").map((each) => each.version);
  if (!served.length) return "It is on disk, but has been unloaded, or not loaded yet.";
  const instead = served.length > 1 ? `Versions ${served.join(", ")} are served` : `Version ${served[0]} is served`;
  return served.some((each) => BigInt(each) > BigInt(version))
    ? `${instead} instead. With \`versions: all\` in the model's config, older ones are served too.`
    : `${instead}. This one has not been loaded yet, or \`versions\` in the model's config leaves it out.`;
}

/** No `model` stands for the overview. With no address, a lone model opens by itself. */
export function chosen(versions, hash) {
  const isLone = !hash && versions.every((each) => each.name === versions[0].name);
  const [, name, version] = hash.split("/");
  const own = versions.filter((each) => isLone || encodeURIComponent(each.name) === name);
  const named = own.find((each) => each.version === version);
  const model = named ?? own.find((each) => each.isNewest) ?? own[0];
  if (name && !model) return { notice: "The server has no such model." };
  return { model, notice: version && !named && `Version ${version} is not there.` };
}

export const badge = (state) => element("span", { class: `state ${state}` }, state);

export function listItems(versions) {
  const item = (href, ...parts) => element("li", {}, element("a", { href }, parts));
  const own = versions.map((each) =>
    item(
      addressOf(each),
      element("bdi", { title: each.name }, each.name),
      element("small", {}, ` v${each.version} `),
      badge(each.isOnStandby ? "standby" : each.state),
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
    badge(each.isOnStandby ? "standby" : each.state),
    each.reason,
  ]);
  return card("Versions", table(["Model", "Version", "State", "Reason"], rows));
}
