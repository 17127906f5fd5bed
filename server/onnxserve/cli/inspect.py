"""`onnxserve inspect`."""

import argparse
import functools
import json
import sys
from typing import Any, NoReturn

from onnxserve.cli import serve
from onnxserve.cli.curl_example import curl_example
from onnxserve.cli.remote import model_path
from onnxserve.cli.trial import Trial, run_trial
from onnxserve.config.pipelines import GRAPH
from onnxserve.core.errors import printable
from onnxserve.schemas.model_file import read_outline
from onnxserve.supervisor.model_record import Served

USAGE = "MODEL [--json] [flags]"
EPILOG = """\
MODEL is any source that `serve` takes, and its flags for models apply. A Python model is run
only with --allow-python.

examples:
  onnxserve inspect model.onnx
  onnxserve inspect hf://Xenova/all-MiniLM-L6-v2 --json
"""

_MAX_PROPERTY_CHARACTERS = 100
_MAX_PROPERTIES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list with all of each model")
    serve.add_arguments(parser, shown_groups=("defaults for every model",), noun="MODEL")


def run(arguments: argparse.Namespace) -> NoReturn:
    run_trial(arguments, functools.partial(_report, arguments.json))


def _report(as_json: bool, trial: Trial) -> bool:
    problems = [f"{each.name}: {problem}" for each in trial.records for problem in each.problems()]
    models = [served for record in trial.records for served in record.serving.values()]
    described = [_described(served, trial) for served in models]
    if as_json:
        print(json.dumps(described, indent=2))
    elif models:
        print("\n\n".join(map(_text, models, described)))
    for problem in problems or ([] if models else ["no model was found"]):
        print(printable(f"onnxserve: {problem}"), file=sys.stderr)
    return bool(models) and not problems


def _described(served: Served, trial: Trial) -> dict[str, Any]:
    build, remote = served.build, trial.remote
    metadata = remote.get_json(model_path("/v1", build.name, build.version) + "/metadata")
    files, is_graph = served.files, build.config.kind == GRAPH
    outline = read_outline(build.path) if is_graph else None
    stamps = [files.stamp, *(stamp for _, stamp in files.weights)]
    stamps = stamps if is_graph else list(files.stamps().values())
    opsets = outline.opset_import if outline else ()
    return {
        "name": build.name,
        "version": build.version,
        "file": trial.sources.shown(str(files.path)),
        "size_bytes": sum(stamp.size_bytes for stamp in stamps if stamp),
        "kind": build.config.kind,
        "ir_version": outline.ir_version if outline else None,
        "opsets": {each.domain or "ai.onnx": each.version for each in opsets},
        **{
            key: metadata[key]
            for key in ("signature", "properties", "batching", "state", "task", "text", "image")
        },
        "example": curl_example(served, metadata, remote)._asdict(),
    }


def _text(served: Served, model: dict[str, Any]) -> str:
    opsets = ", ".join(f"{domain} {version}" for domain, version in model["opsets"].items())
    lines = [
        f"Model {model['name']}, version {model['version']}",
        *(f"  {line}" for line in served.announcement.signature_lines),
        *(
            f"  columns of {spec['name']}: {', '.join(spec['features'])}"
            for spec in model["signature"]["inputs"]
            if "features" in spec
        ),
        f"  opsets  {opsets}; IR version {model['ir_version']}"
        if model["kind"] == GRAPH
        else f"  kind    {model['kind']}",
        f"  size    {_size_text(model['size_bytes'])}",
    ]
    properties = list(model["properties"].items())
    lines += [f"  {_short(key)}: {_short(text)}" for key, text in properties[:_MAX_PROPERTIES]]
    if properties[_MAX_PROPERTIES:]:
        lines.append(f"  ... and {len(properties) - _MAX_PROPERTIES} more properties")
    example = model["example"]
    if example["works"]:
        lines += ["", "Once it is served, this works:", f"  {example['command']}"]
    else:
        lines += ["", f"Made-up input fails: {example['problem']}"]
        lines += ["Put a real request under `samples` in its config, to see one that works here."]
        lines += ["Its form is:", f"  {example['command']}"] if example["command"] else []
    return "\n".join(map(printable, lines))


def _short(text: str) -> str:
    if len(text) <= _MAX_PROPERTY_CHARACTERS:
        return text
    return f"{text[:_MAX_PROPERTY_CHARACTERS]}... ({len(text):,} characters)"


def _size_text(size_bytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes} bytes"
