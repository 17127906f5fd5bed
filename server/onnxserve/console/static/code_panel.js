// Shows the call in the try-it panel as code, and copies it.

import { BASE, modelPath, read } from "./api.js";
import { choice, element } from "./dom.js";
import { shortened } from "./format.js";
import { KEY_VARIABLE, curl, grpcurl, python } from "./snippets.js";

const PRIVATE_AUTHORITY =
  "For a private authority, set CURL_CA_BUNDLE and SSL_CERT_FILE to its certificate's file.";

/** `currentCall` gives the path and body; call `update` when they change. */
export function codePanel(server, target, currentCall) {
  const writers = {
    curl: ({ path, body }) => curl(server, BASE + path, body),
    Python: ({ path, body }) => python(server, BASE + path, body),
    async grpcurl({ body, isText }) {
      if (isText) throw new Error("gRPC takes no text. Choose Tensors for a grpcurl call.");
      const request = await read(`/ui/api${modelPath(target)}/grpc-request`, body);
      return grpcurl(server, location.hostname, request);
    },
  };
  const listing = element("pre", { tabindex: 0, role: "region", "aria-label": "Code" });
  const problem = element("p", { class: "problem" });
  const copied = element("span", { class: "quiet", role: "status" });
  const button = element("button", { type: "button" }, "Copy");
  let language = "curl";
  let latest;

  async function written() {
    try {
      return { code: await writers[language](currentCall()), message: "" };
    } catch (error) {
      return { code: "", message: error.message };
    }
  }

  async function update() {
    const own = (latest = written());
    copied.textContent = "";
    const { code, message } = await own;
    if (own !== latest) return;
    listing.textContent = shortened(code, 4000);
    problem.textContent = message;
    listing.hidden = button.disabled = !code;
  }

  button.onclick = async () => {
    const { code } = await latest;
    if (code) copied.textContent = (await copy(code)) ? "Copied" : "The browser refused to copy";
  };
  const languages = choice("Language", Object.keys(writers), (name) => {
    language = name;
    update();
  });
  const node = element(
    "div",
    { class: "code" },
    element("div", { class: "bar" }, languages, copied, button),
    listing,
    problem,
    server.needs_key && element("p", { class: "quiet" }, `Set ${KEY_VARIABLE} to your key first.`),
    server.has_tls && element("p", { class: "quiet" }, PRIVATE_AUTHORITY),
  );
  return { node, update };
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only pages from localhost get the clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isDone = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isDone;
  }
}
