// Polls the server, asks for the key, and shows what the address names.

import { Refusal, hasKey, modelPath, read, readJson, setKey } from "./api.js";
import * as catalog from "./catalog.js";
import { charts } from "./charts.js";
import { details } from "./details.js";
import { byId, element, show } from "./dom.js";
import { count } from "./format.js";
import { History } from "./metrics.js";
import { releaseCards } from "./release.js";
import { cancelRequest, tryPanel } from "./try_panel.js";

const POLL_MS = 1000;
const MAX_POLL_MS = 10_000;
const MIN_MODELS_TO_FILTER = 8;

const main = document.querySelector("main");
const drawCharts = charts(byId("charts"));
const traffic = new History();
let timer;
let lastView;
let round = 0;
let sampledAt = -Infinity;

async function refresh() {
  clearTimeout(timer);
  const own = ++round;
  const start = performance.now();
  try {
    const view = await fetchView();
    if (own !== round) return;
    render((lastView = view));
    setConnection("ready", "Live");
  } catch (error) {
    if (own !== round) return;
    traffic.noteOutage();
    if (error.status === 401) return lock(hasKey() ? "The server refused that key." : "");
    if (lastView && byId("lock").hidden) render(inDoubt(lastView));
    setConnection("failed", error instanceof Refusal ? error.message : "No answer; trying again");
  }
  // A server that is slow to report, being busy or having many models, is asked less often.
  const pauseMs = Math.min(MAX_POLL_MS, Math.max(POLL_MS, 5 * (performance.now() - start)));
  if (!document.hidden) timer = setTimeout(refresh, pauseMs);
}

async function fetchView() {
  const server = await readJson("/ui/api/server");
  const [index] = await Promise.all([readJson("/v2/repository/index", "{}"), sample()]);
  let versions = catalog.versionsOf(index);
  const name = catalog.chosen(versions, location.hash).model?.name;
  const release = name && (await readIfThere(`/v1${modelPath({ name })}/release/status`));
  if (release) versions = catalog.underRelease(versions, name, release);
  const { model, notice } = catalog.chosen(versions, location.hash);
  // A lone model's page gets its address, so that it stays open when a second model arrives.
  if (model && !location.hash) history.replaceState(null, "", catalog.addressOf({ ...model, isNewest: true }));
  const metadata = model?.state === "ready" ? await readIfThere(`/v1${modelPath(model)}/metadata`) : null;
  return { server, versions, model, notice, metadata, release };
}

/** While the server does not answer, nothing is known to be ready. */
function inDoubt(view) {
  const doubted = (version) => version && { ...version, state: "unknown", reason: "" };
  return { ...view, versions: view.versions.map(doubted), model: doubted(view.model) };
}

async function sample() {
  // Choosing a model refreshes too, and a rate over a few milliseconds would be noise.
  if (performance.now() - sampledAt < POLL_MS / 2) return;
  sampledAt = performance.now();
  traffic.add(await read("/metrics"), performance.now());
}

async function readIfThere(path) {
  try {
    return await readJson(path);
  } catch (error) {
    if (error.status === 404) return null; // It was unloaded after the index was read.
    throw error;
  }
}

function render({ server, versions, model, notice, metadata, release }) {
  byId("lock").hidden = true;
  byId("console").hidden = false;
  byId("forget").hidden = !hasKey();
  byId("release").textContent = server.version;
  document.title = model ? `${model.name} · onnxserve` : "onnxserve";

  show(byId("models"), versions, () => catalog.listItems(versions));
  catalog.markCurrent(byId("models"), model);
  byId("filter").hidden = versions.length < MIN_MODELS_TO_FILTER;
  filterModels();

  const listed = versions.filter((each) => !model || each.name === model.name);
  const about = metadata?.properties.description;
  show(byId("heading"), [model, listed, about, notice], () =>
    [heading(model, listed, about), notice && element("p", { class: "problem" }, notice)].flat(),
  );
  show(byId("versions"), listed, () => catalog.versionTable(listed));
  show(byId("details"), metadata, () => metadata && details(metadata));
  show(byId("releases"), [release, model?.reason], () => release && releaseCards(release, model?.reason));
  drawCharts(traffic.points(model));

  // Calls to the version with all the traffic name none, so that copied code follows updates.
  const target = model && { name: model.name, version: model.isNewest && !model.isSplit ? "" : model.version };
  const inputs = [server, target, metadata?.signature, metadata?.example, metadata?.has_state, metadata?.task, metadata?.image.threshold];
  show(byId("try"), inputs, () => {
    cancelRequest();
    return metadata && tryPanel(server, target, metadata);
  });
}

function heading(model, versions, about) {
  const title = (...parts) => element("div", { class: "title" }, parts);
  if (!model) {
    const ready = versions.filter((each) => each.state === "ready").length;
    const all = count(versions.length, "version");
    const summary = versions[0]?.state === "unknown" ? all : `${ready} of ${all} ready`;
    return title(element("h1", {}, "All models"), element("span", { class: "quiet" }, summary));
  }
  const version = element("span", { class: "quiet" }, `version ${model.version}`);
  return [
    title(element("h1", {}, model.name), version, catalog.badge(model.state)),
    about && element("p", { class: "quiet about" }, about.slice(0, 300)),
    model.reason && element("p", { class: model.state === "unloaded" ? "quiet" : "problem" }, model.reason),
  ];
}

function filterModels() {
  const wanted = byId("filter").hidden ? "" : byId("filter").value.toLowerCase();
  for (const name of byId("models").querySelectorAll("bdi")) {
    name.closest("li").hidden = !name.textContent.toLowerCase().includes(wanted);
  }
}

function setConnection(state, text) {
  byId("connection").className = `state ${state}`;
  show(byId("connection"), text, () => text);
}

function lock(problem) {
  setKey("");
  setConnection("", "Locked");
  byId("console").hidden = byId("forget").hidden = true;
  byId("lock").hidden = false;
  byId("lock-problem").textContent = problem;
  byId("key").focus();
}

byId("lock").onsubmit = async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (/[^ -~]/.test(key)) return lock("A key holds only ASCII characters.");
  setKey(key);
  await refresh();
  main.focus({ preventScroll: true });
};
byId("forget").onclick = () => {
  setKey("");
  location.reload(); // Also drops all that was read with the key.
};
byId("skip").onclick = () => main.focus();
byId("filter").oninput = filterModels;
// The table is at the foot of the page, and what its links open starts at the top.
byId("versions").onclick = (event) => {
  if (!event.target.closest("a")) return;
  main.focus();
  scrollTo(0, 0);
};
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && byId("lock").hidden) refresh();
});
refresh();
