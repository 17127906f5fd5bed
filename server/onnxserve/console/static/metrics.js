// Turns readings of /metrics into points for the charts.

export const WINDOW_MS = 120_000;
const SAMPLE = /^onnxserve_(\w+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
const WHOLE_SERVER = "";

const noTotals = () => ({ requests: 0, errors: 0, queued: 0, rows: 0, runs: 0, within: new Map() });

function countRequests(totals, value, { outcome }) {
  totals.requests += value;
  if (outcome !== "success" && outcome !== "cancelled") totals.errors += value;
}

const ADDERS = {
  requests_total: countRequests,
  refused_requests_total: countRequests,
  queue_depth: (totals, value) => (totals.queued += value),
  batch_rows_sum: (totals, value) => (totals.rows += value),
  batch_rows_count: (totals, value) => (totals.runs += value),
  request_duration_seconds_bucket({ within }, value, { le }) {
    const boundMs = le === "+Inf" ? Infinity : le * 1000;
    within.set(boundMs, (within.get(boundMs) ?? 0) + value);
  },
};

// The page of the newest version follows updates, so it counts the model's earlier ones too.
const scopeOf = (model) =>
  !model ? WHOLE_SERVER : model.isNewest ? model.name : `${model.name}/${model.version}`;

function totalsByScope(text) {
  const totals = new Map();
  for (const line of text.split("\n")) {
    const [, metric, pairs, value] = SAMPLE.exec(line) ?? [];
    if (!ADDERS[metric]) continue;
    const labels = {};
    for (const [, key, quoted] of pairs.matchAll(LABEL)) labels[key] = quoted.replace(/\\(.)/g, "$1");
    const own = labels.model ? [labels.model, `${labels.model}/${labels.version}`] : [];
    for (const scope of [WHOLE_SERVER, ...own]) {
      if (!totals.has(scope)) totals.set(scope, noTotals());
      ADDERS[metric](totals.get(scope), Number(value), labels);
    }
  }
  return totals;
}

/** Interpolates within a bucket, as Prometheus does. `buckets` are [bound, cumulative count]. */
function percentile(buckets, share) {
  const rank = share * (buckets.at(-1)?.[1] ?? 0);
  if (rank <= 0) return null;
  const at = buckets.findIndex(([, count]) => count >= rank);
  const [[low, below], [high, count]] = [buckets[at - 1] ?? [0, 0], buckets[at]];
  return high === Infinity ? low : low + ((high - low) * (rank - below)) / (count - below);
}

function point(before, after, time, seconds) {
  // Counters fall only when the whole server has restarted.
  if (after.requests < before.requests) before = noTotals();
  const more = (key) => after[key] - before[key];
  const buckets = [...after.within].map(([ms, count]) => [ms, count - (before.within.get(ms) ?? 0)]);
  return {
    time,
    requests: more("requests") / seconds,
    errors: more("errors") / seconds,
    queued: after.queued,
    rows: more("runs") > 0 ? more("rows") / more("runs") : null,
    p50: percentile(buckets, 0.5),
    p95: percentile(buckets, 0.95),
    p99: percentile(buckets, 0.99),
  };
}

export class History {
  #readings = [];
  #hasMissedOne = false;

  noteOutage() {
    this.#hasMissedOne = true;
  }

  add(text, time) {
    this.#readings = this.#readings.filter((each) => each.time >= time - WINDOW_MS);
    this.#readings.push({ time, totals: totalsByScope(text), followsOutage: this.#hasMissedOne });
    this.#hasMissedOne = false;
  }

  /** Without a model, of the whole server. */
  points(model) {
    const totals = (reading) => reading.totals.get(scopeOf(model)) ?? noTotals();
    return this.#readings.slice(1).map((after, at) => {
      if (after.followsOutage) return { time: after.time };
      const before = this.#readings[at];
      return point(totals(before), totals(after), after.time, (after.time - before.time) / 1000);
    });
  }
}
