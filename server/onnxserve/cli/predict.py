"""`onnxserve predict`."""

import argparse
import contextlib
import gc
import os
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from onnxserve.cli.files import arrays, bodies, pictures, tables
from onnxserve.cli.files.job import PredictJob, TableOptions
from onnxserve.cli.files.picture_search import are_pictures, find_pictures
from onnxserve.cli.files.progress import say
from onnxserve.cli.files.saving import check_is_not_input, is_stream, output_to
from onnxserve.cli.files.scoring import carry_out
from onnxserve.cli.files.source import STANDARD_INPUT, Source, format_of, open_source
from onnxserve.cli.files.table_outputs import WRITERS
from onnxserve.cli.files.task_parameters import TaskOptions, check_parameters, read_parameters
from onnxserve.cli.files.waiting import patiently
from onnxserve.cli.flags import add_flags
from onnxserve.cli.remote import Remote, model_path
from onnxserve.config.checks import one_of
from onnxserve.config.flags import flag_group, flags_of, read_flags
from onnxserve.config.settings import File, Seconds, Secret, Timeout
from onnxserve.core.errors import CommandFailed, quoted

USAGE = "URL MODEL FILE [--output FILE] [flags]"
EPILOG = """\
FILE may be:       and the output, of which the first is also printed without --output:
  .csv .tsv .txt     .csv .json .jsonl .parquet .npy
  .jsonl .parquet    .jsonl .csv .json .parquet .npy
  pictures           .csv .json .jsonl .parquet .npy (name several, or folders of them)
  .npy .npz          .json .npz .npy
  .json              .json
  .pb                .json .npz .npy .pb
Any but a picture may be compressed with gzip, and - is standard input.
After an interruption, the same command with --output goes on where it stopped.

examples:
  onnxserve predict localhost:8001 iris flowers.csv --keep id --output scored.csv
  onnxserve predict localhost:8001 churn users.parquet -o scored.parquet --rejects rejects.csv
  onnxserve predict localhost:8001 all-MiniLM-L6-v2 reviews.csv --column review -o vectors.npy
  onnxserve predict localhost:8001 resnet photos/ --top-k 3 --output labels.csv
  onnxserve predict localhost:8001 resnet:2 image.npy --output scores.npy
"""

_DEFAULT_WAIT_S = 300
# More than a chunk has. Searching its rows for cycles, which they never have, took a fifth longer.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
# For each format of the input, those of the output. The first is also printed.
_OUTPUT_FORMATS = {
    **dict.fromkeys(tables.CSV_FORMATS, tuple(WRITERS)),
    **dict.fromkeys(tables.TYPED_FORMATS, tuple(dict.fromkeys([".jsonl", *WRITERS]))),
    **dict.fromkeys((".npy", ".npz"), (".json", ".npz", ".npy")),
    ".json": (".json",),
    ".pb": (".json", ".npz", ".npy", ".pb"),
}
_SENT_WHOLE = {
    **dict.fromkeys((".npy", ".npz"), arrays.predict),
    ".json": bodies.predict_json,
    ".pb": bodies.predict_protobuf,
}
_Format = Annotated[str, one_of(*(each[1:] for each in _OUTPUT_FORMATS), metavar="FORMAT")]
_server, _files = flag_group("the server"), flag_group("files")


# fmt: off
@dataclass(frozen=True, slots=True)
class ServerOptions:
    api_key: Secret | None = _server(None, "the server's key", is_secret=True)
    tls_ca: File | None = _server(None, "a CA certificate to trust for https://")
    timeout_s: Timeout = _server(120.0, "for each request")
    wait_s: Seconds | None = _server(
        None, f"for an absent server to come up (default: {_DEFAULT_WAIT_S}, but 0 at the start)")


@dataclass(frozen=True, slots=True)
class FileOptions:
    rejects: File | None = _files(None, "save the rows that do not fit there, and score the rest")
    input_format: _Format | None = _files(
        None, "such as csv, jsonl or parquet, where the input's name does not say")
    output_format: _Format | None = _files(None, "the same for the output, as when it is printed")
# fmt: on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server's REST address")
    parser.add_argument("model", metavar="MODEL", help="NAME, NAME:VERSION or NAME:LABEL")
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="the inputs")
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, help="save the outputs there")
    for options in (FileOptions, ServerOptions, TaskOptions, TableOptions):
        add_flags(parser, options)


def run(arguments: argparse.Namespace) -> None:
    try:
        with contextlib.ExitStack() as stack:
            # By default SIGTERM would skip the tidying up.
            earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, earlier)
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            _predict(arguments, stack)
    except BrokenPipeError:
        raise
    except OSError as error:
        place = error.filename or arguments.output or "standard output"
        raise CommandFailed(f"{place}: {error.strerror or error}") from None


def _predict(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    server = ServerOptions(**read_flags(ServerOptions, vars(arguments)))
    files = FileOptions(**read_flags(FileOptions, vars(arguments)))
    table = TableOptions(**read_flags(TableOptions, vars(arguments)))
    parameters = read_parameters(TaskOptions(**read_flags(TaskOptions, vars(arguments))))
    paths, target = arguments.files, arguments.output
    remote = Remote(arguments.url, server.api_key, server.timeout_s, server.tls_ca)
    stack.callback(remote.close)
    name, version = _model_named(arguments.model, arguments.url)
    found = _pictures_among(paths, arguments)
    source = None if found else _the_only_file(paths, files, stack)
    is_table = source is not None and source.format not in _SENT_WHOLE
    _check_outputs(target, files.rejects, found or paths, has_rows=is_table or bool(found))
    suffix = _output_format(source, target, files.output_format)
    metadata_path = model_path("/v1", name, version) + "/metadata"
    # Unless told to wait, it takes a server that has never answered for a wrong address.
    metadata = patiently(lambda: remote.get_json(metadata_path), server.wait_s or 0)
    if not {"fingerprint", "takes"} <= metadata.keys():
        raise CommandFailed(f"the server at {arguments.url} is older than this command")
    task = metadata["text"]["task"] if is_table else metadata["task"]
    if is_table and task is None:
        _remark_on_table(name, metadata)
    input_name = pictures.picture_input(name, metadata) if found else ""
    check_parameters(parameters, task if found or is_table else None)
    job = PredictJob.of(
        remote,
        name,
        metadata,
        task=task,
        parameters=parameters,
        table=table,
        output_suffix=suffix,
        takes_rejects=files.rejects is not None,
        wait_s=_DEFAULT_WAIT_S if server.wait_s is None else server.wait_s,
    )
    if source is None:
        carry_out(lambda: pictures.prepare(found, input_name, job), target, files.rejects)
    elif is_table:
        carry_out(lambda: tables.prepare(source, job), target, files.rejects)
    else:
        with output_to(target) as output:
            _SENT_WHOLE[source.format](job, source, output.file)


def _pictures_among(sources: list[Path], arguments: argparse.Namespace) -> list[Path]:
    """Empty if the files are of another kind."""
    if not are_pictures(sources):
        return []
    for flag in flags_of(TableOptions):
        if vars(arguments)[flag.keyword] and flag.setting != "chunk_rows":
            raise CommandFailed(f"--{flag.name} is for tables, and not for pictures")
    return find_pictures(sources)


def _the_only_file(paths: list[Path], files: FileOptions, stack: contextlib.ExitStack) -> Source:
    path, *others = paths
    if others:
        raise CommandFailed("only pictures can be sent several at a time; name one file")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise CommandFailed(f"{path} is a workbook; save it as CSV")
    source = stack.enter_context(open_source(path, files.input_format))
    if source.format not in _OUTPUT_FORMATS:
        raise CommandFailed(
            f"{path} is of no known kind; expected a picture, a folder of them, or one of "
            f"{', '.join(_OUTPUT_FORMATS)}; or say which it is with --input-format"
        )
    return source


def _check_outputs(
    target: Path | None, rejects: Path | None, sources: list[Path], has_rows: bool
) -> None:
    for path in filter(None, (target, rejects)):
        if path.suffix.lower() == ".gz":
            raise CommandFailed(f"{path} would not be compressed; leave out .gz, or save Parquet")
        if path == STANDARD_INPUT:
            raise CommandFailed("- is for the input; to print, name /dev/stdout or /dev/stderr")
    for source in sources:
        check_is_not_input(target, source)
        if rejects:
            check_is_not_input(rejects, source, "--rejects")
    if not rejects:
        return
    if not has_rows:
        raise CommandFailed("--rejects is for tables and pictures; this file is one request")
    if os.path.realpath(rejects) == os.path.realpath(target or "/dev/stdout") and (
        rejects.is_file() or not rejects.exists()
    ):
        raise CommandFailed("--rejects must name another file than the output")


def _remark_on_table(name: str, metadata: dict[str, Any]) -> None:
    """Otherwise a table of texts or of file names would only be told that it fits no tensor."""
    if metadata["takes"] == "text":
        say(f"model {quoted(name)} takes token ids, and no text: {metadata['text']['reason']}")
    elif "input" in metadata["image"]:
        say(f"model {quoted(name)} takes pictures; to send some, name them or their folder")


def _output_format(source: Source | None, target: Path | None, told: str | None) -> str:
    """A pipe or a device whose name gives no format gets the one that is printed."""
    formats = _OUTPUT_FORMATS[source.format if source else ".csv"]
    named = f".{told}" if told else format_of(target) if target else ""
    if named in formats:
        return named
    if not named and (target is None or is_stream(target)):
        return formats[0]
    inputs = source.name if source else "pictures"
    raise CommandFailed(f"the outputs for {inputs} can be saved as {' or '.join(formats)}")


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
