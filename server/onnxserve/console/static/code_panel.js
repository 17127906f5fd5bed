// Shows the call in the try-it panel as code, and copies it.

import { BASE, modelPath, read } from "./api.js";
import { choice, element } from "./dom.js";
import { copyButton } from "./exports.js";
import { shortened } from "./format.js";
import { KEY_VARIABLE, curl, grpcurl, python } from "./snippets.js";

const PRIVATE_AUTHORITY =
  "For a private authority, set CURL_CA_BUNDLE and SSL_CERT_FILE to its certificate's file.";

/** `currentCall` gives a form's call; call `update` when that changes. */
export function codePanel(server, target, currentCall) {
  const writers = {
    curl: ({ path, body, fileName }) => curl(server, BASE + path, body, fileName),
    Python: ({ path, body, fileName }) => python(server, BASE + path, body, fileName),
    async grpcurl({ body, hasGrpcTwin }) {
      if (!hasGrpcTwin) throw new Error("gRPC has no such route. Choose Tensors for a grpcurl call.");
      const request = await read(`/ui/api${modelPath(target)}/grpc-request`, body);
      return grpcurl(server, location.hostname, request);
    },
  };
  if (!server.grpc_port) delete writers.grpcurl;
  const listing = element("pre", { tabindex: 0, role: "region", "aria-label": "Code" });
  const problem = element("p", { class: "problem" });
  const fileNote = element("p", { class: "quiet" });
  const [copied, button] = copyButton("Copy", async () => (await latest).code);
  let language = "curl";
  let latest;

  async function written() {
    try {
      const call = await currentCall();
      return { code: await writers[language](call), message: "", fileName: call.fileName };
    } catch (error) {
      return { code: "", message: error.message };
    }
  }

  async function update() {
    const own = (latest = written());
    copied.textContent = "";
    const { code, message, fileName } = await own;
    if (own !== latest) return;
    listing.textContent = shortened(code, 4000);
    problem.textContent = message;
    fileNote.textContent = fileName ? `Run it in the folder that holds ${fileName}.` : "";
    listing.hidden = button.disabled = !code;
  }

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
    fileNote,
    server.needs_key && element("p", { class: "quiet" }, `Set ${KEY_VARIABLE} to your key first.`),
    server.has_tls && element("p", { class: "quiet" }, PRIVATE_AUTHORITY),
  );
  return { node, update };
}
