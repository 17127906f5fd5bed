// A call as curl, Python or grpcurl. They read the key from the environment, and never hold it.

export const KEY_VARIABLE = "ONNXSERVE_API_KEY";
const AUTHORIZATION = `-H "Authorization: Bearer $${KEY_VARIABLE}"`;
// Linux limits one argument to 128 KiB, and a character takes up to three bytes.
const MAX_ARGUMENT_CHARACTERS = 30_000;

const quoted = (text) =>
  /^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;

const headerFlags = ({ headers = {} }) => Object.entries(headers).map((pair) => `-H ${quoted(pair.join(": "))}`);

const command = (...lines) => lines.filter(Boolean).join(" \\\n  ");

// No JSON string holds a raw line break, so this changes no value.
const oneLine = (json) => json.trim().replace(/(?<=[[{])\n\s*|\n\s*(?=[\]}])/g, "").replace(/\n\s*/g, " ");

/** The body's flag, and what follows the command. One line of JSON cannot end the here-document. */
function data(json, inlineFlag, stdinFlag) {
  const line = oneLine(json);
  if (line.length <= MAX_ARGUMENT_CHARACTERS) return [`${inlineFlag} ${quoted(line)}`, ""];
  return [stdinFlag, ` <<'JSON'\n${line}\nJSON`];
}

// For curl, the file "-" is the standard input.
const upload = (fileName) => `--data-binary @${quoted(fileName === "-" ? "./-" : fileName)}`;

/** Sends the file if there is a `fileName`, and otherwise the JSON in `body`; so does `python`. */
export function curl(server, url, body, fileName) {
  const [flag, input] = fileName ? [upload(fileName), ""] : data(body, "--data-raw", "--data-binary @-");
  return (
    command(
      `curl ${quoted(url)}`,
      server.needs_key && AUTHORIZATION,
      ...headerFlags(server),
      server.needs_client_certificate && "--cert client.pem --key client.key",
      flag,
    ) + input
  );
}

export function grpcurl(server, host, request) {
  const [flag, input] = data(request, "-d", "-d @");
  return (
    command(
      `grpcurl${server.has_tls ? "" : " -plaintext"} -max-msg-sz ${2 ** 31 - 1}`,
      server.needs_key && AUTHORIZATION,
      ...headerFlags(server),
      server.needs_client_certificate && "-cert client.pem -key client.key",
      flag,
      `${quoted(`${host}:${server.grpc_port}`)} onnxruntime.server.PredictionService/Predict`,
    ) + input
  );
}

function pythonBytes(json) {
  const line = oneLine(json);
  // A JSON string is a Python one too, but a raw one is easier to read and to edit.
  return `${/['\r\0]|\\$/.test(line) ? JSON.stringify(line) : `r'${line}'`}.encode()`;
}

export function python(server, url, body, fileName) {
  const { needs_key: hasKey, needs_client_certificate: hasCertificate } = server;
  return [
    "import json",
    hasKey && "import os",
    hasCertificate && "import ssl",
    "import urllib.error",
    "import urllib.request",
    Boolean(fileName) && "from pathlib import Path",
    "",
    `url = ${JSON.stringify(url)}`,
    `body = ${fileName ? `Path(${JSON.stringify(fileName)}).read_bytes()` : pythonBytes(body)}`,
    `headers = {"Content-Type": "application/${fileName ? "octet-stream" : "json"}"}`,
    hasKey && `headers["Authorization"] = "Bearer " + os.environ["${KEY_VARIABLE}"]`,
    ...Object.entries(server.headers ?? {}).map(([name, value]) => `headers["${name}"] = "${value}"`),
    "request = urllib.request.Request(url, body, headers)",
    hasCertificate && "context = ssl.create_default_context()",
    hasCertificate && 'context.load_cert_chain("client.pem", "client.key")',
    "try:",
    `    with urllib.request.urlopen(request${hasCertificate ? ", context=context" : ""}) as reply:`,
    "        print(json.load(reply))",
    "except urllib.error.HTTPError as error:",
    "    raise SystemExit(error.read().decode())",
  ]
    .filter((each) => each !== false)
    .join("\n");
}
