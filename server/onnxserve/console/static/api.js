// Calls to the server, with the key.

// Relative to this file, so that the console works under a proxy's path prefix.
export const BASE = new URL("..", import.meta.url).href.replace(/\/$/, "");
const POLL_TIMEOUT_MS = 10_000;

export class Refusal extends Error {
  constructor(status, text) {
    super(messageOf(text) || `the server answered ${status}`);
    this.status = status;
  }
}

/** The message in any dialect's error body. */
export function messageOf(text) {
  try {
    const body = JSON.parse(text);
    return body.error?.message ?? body.error ?? body.error_message ?? text;
  } catch {
    return text;
  }
}

// A browser may deny storage; the key then lasts until the page is reloaded.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem("onnxserve-key")) ?? "";

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  withStorage((storage) => storage.setItem("onnxserve-key", value));
}

/** A POST if there is a body: JSON or a file. The reply stays text: parsing would round 64-bit integers. */
export async function send(path, body, signal, moreHeaders) {
  const type = body instanceof Blob ? "application/octet-stream" : "application/json";
  // The second tells the server that this is its own page, where a proxy has hidden that.
  const headers = { "content-type": type, "x-onnxserve-console": "1", ...moreHeaders };
  if (key) headers.authorization = `Bearer ${key}`;
  const method = body === undefined ? "GET" : "POST";
  const start = performance.now();
  const response = await fetch(BASE + path, { method, headers, body, signal, cache: "no-store" });
  const text = await response.text();
  return { status: response.status, text, ms: performance.now() - start };
}

export async function read(path, body) {
  const { status, text } = await send(path, body, AbortSignal.timeout(POLL_TIMEOUT_MS));
  if (status !== 200) throw new Refusal(status, text);
  return text;
}

export const readJson = async (path, body) => JSON.parse(await read(path, body));

export const modelPath = ({ name, version }) =>
  `/models/${encodeURIComponent(name)}${version ? `/versions/${version}` : ""}`;
