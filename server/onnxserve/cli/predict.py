"""`onnxserve predict`."""

import argparse
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxserve.cli.files import arrays, bodies, pictures, tables
from onnxserve.cli.files.job import PredictJob, TableOptions, say
from onnxserve.cli.files.picture_search import are_pictures, find_pictures
from onnxserve.cli.files.saving import check_is_not_input, is_stream, output_to
from onnxserve.cli.files.table_outputs import WRITERS
from onnxserve.cli.files.task_parameters import TaskOptions, check_parameters, read_parameters
from onnxserve.cli.flags import add_flags
from onnxserve.cli.remote import Remote, model_path
from onnxserve.config.flags import flag_group, flags_of, read_flags
from onnxserve.config.settings import File, Secret, Timeout
from onnxserve.core.errors import CommandFailed, quoted

USAGE = "URL MODEL FILE [--output FILE] [flags]"
EPILOG = """\
FILE may be:     and the output, of which the first is also printed without --output:
  .csv .tsv .txt   .csv .json .npy
  pictures         .csv .json .npy (name several, or folders of them)
  .npy .npz        .json .npz .npy
  .json            .json
  .pb              .json .npz .npy .pb

examples:
  onnxserve predict localhost:8001 iris flowers.csv --keep id --output scored.csv
  onnxserve predict localhost:8001 all-MiniLM-L6-v2 reviews.csv --column review -o vectors.npy
  onnxserve predict localhost:8001 resnet photos/ --top-k 3 --output labels.csv
  onnxserve predict localhost:8001 resnet:2 image.npy --output scores.npy
"""

_server = flag_group("the server")


@dataclass(frozen=True, slots=True)
class ServerOptions:
    api_key: Secret | None = _server(None, "the server's key", is_secret=True)
    tls_ca: File | None = _server(None, "an authority to trust for https://")
    timeout_s: Timeout = _server(120.0, "for each request")


_ABOUT_INPUTS = ("aliases", "defaults", "categories")
# By the suffix of the input: what sends it, and the suffixes that it can write.
_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), (tables.predict, tuple(WRITERS))),
    **dict.fromkeys((".npy", ".npz"), (arrays.predict, (".json", ".npz", ".npy"))),
    ".json": (bodies.predict_json, (".json",)),
    ".pb": (bodies.predict_protobuf, (".json", ".npz", ".npy", ".pb")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server's REST address")
    parser.add_argument("model", metavar="MODEL", help="NAME, NAME:VERSION or NAME:LABEL")
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="the inputs")
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, help="save the outputs there")
    add_flags(parser, ServerOptions)
    add_flags(parser, TaskOptions)
    add_flags(parser, TableOptions)


def run(arguments: argparse.Namespace) -> None:
    server = ServerOptions(**read_flags(ServerOptions, vars(arguments)))
    table = TableOptions(**read_flags(TableOptions, vars(arguments)))
    parameters = read_parameters(TaskOptions(**read_flags(TaskOptions, vars(arguments))))
    sources, target = arguments.files, arguments.output
    remote = Remote(arguments.url, server.api_key, server.timeout_s, server.tls_ca)
    name, version = _model_named(arguments.model, arguments.url)
    try:
        found = _pictures_among(sources, arguments)
        send, suffixes = (None, tuple(WRITERS)) if found else _kind_of(sources)
        suffix = _output_suffix(sources[0], target, suffixes)
        for source in found or sources:
            check_is_not_input(target, source)
        metadata = remote.get_json(model_path("/v1", name, version) + "/metadata")
        if not {"fingerprint", "takes"} <= metadata.keys():
            raise CommandFailed(f"the server at {arguments.url} is older than this command")
        # One model for all chunks, even if another arrives meanwhile.
        model, fingerprint = (name, metadata["model_spec"]["version"]), metadata["fingerprint"]
        signature = metadata["signature"] | {key: metadata[key] for key in _ABOUT_INPUTS}
        task = metadata["text"]["task"] if send is tables.predict else metadata["task"]
        if send is tables.predict and task is None:
            _remark_on_table(name, metadata)
        send = send or functools.partial(pictures.predict, found, _picture_input(name, metadata))
        check_parameters(parameters, task if found or send is tables.predict else None)
        with output_to(target) as output:
            about_model = (remote, model, fingerprint, signature, task, parameters)
            send(PredictJob(*about_model, sources[0], output, suffix, table))
    except BrokenPipeError:
        raise
    except OSError as error:
        place = error.filename or target or "standard output"
        raise CommandFailed(f"{place}: {error.strerror or error}") from None


def _pictures_among(sources: list[Path], arguments: argparse.Namespace) -> list[Path]:
    """Empty if the files are of another kind."""
    if not are_pictures(sources):
        return []
    for flag in flags_of(TableOptions):
        if vars(arguments)[flag.keyword] and flag.setting != "chunk_rows":
            raise CommandFailed(f"--{flag.name} is for tables, and not for pictures")
    return find_pictures(sources)


def _kind_of(sources: list[Path]) -> tuple[Callable[[PredictJob], None], tuple[str, ...]]:
    source, *others = sources
    if others:
        raise CommandFailed("only pictures can be sent several at a time; name one file")
    if source.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise CommandFailed(f"{source} is a workbook; save it as CSV")
    if source.suffix.lower() not in _KINDS:
        source.stat()  # It may be a misspelt folder.
        raise CommandFailed(
            f"{source} is of no known kind; expected a picture, a folder of them, "
            f"or one of {', '.join(_KINDS)}"
        )
    return _KINDS[source.suffix.lower()]


def _remark_on_table(name: str, metadata: dict[str, Any]) -> None:
    """Otherwise a table of texts or of file names would only be told that it fits no tensor."""
    if metadata["takes"] == "text":
        say(f"model {quoted(name)} takes token ids, and no text: {metadata['text']['reason']}")
    elif "input" in metadata["image"]:
        say(f"model {quoted(name)} takes pictures; to send some, name them or their folder")


def _picture_input(name: str, metadata: dict[str, Any]) -> str:
    if "input" not in (image := metadata["image"]):
        raise CommandFailed(f"model {quoted(name)} cannot take pictures: {image['reason']}")
    return str(image["input"])


def _output_suffix(source: Path, target: Path | None, suffixes: tuple[str, ...]) -> str:
    """A pipe or a device whose name gives no format gets the one that is printed."""
    if target and target.suffix.lower() in suffixes:
        return target.suffix.lower()
    if target is None or (not target.suffix and is_stream(target)):
        return suffixes[0]
    raise CommandFailed(f"the outputs for {source} can be saved as {' or '.join(suffixes)}")


def _model_named(text: str, url: str) -> tuple[str, str]:
    """Catches the two things that are at hand after `inspect`: its route, and the model's file."""
    if re.search(r"/v[12]/", url):
        raise CommandFailed("URL is the server's address alone, such as localhost:8001")
    if "/" in text:
        raise CommandFailed(
            f"MODEL is the name that it is served under, such as {quoted(Path(text).stem)}"
        )
    name, _, version = text.partition(":")
    return name, version
