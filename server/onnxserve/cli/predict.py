"""`onnxserve predict`."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxserve.cli import values
from onnxserve.cli.files import arrays, bodies, tables
from onnxserve.cli.files.job import PredictJob, TableOptions
from onnxserve.cli.flags import Flag, add_flags, read_flags
from onnxserve.cli.remote import Remote, model_path
from onnxserve.core.errors import CommandFailed

USAGE = "URL MODEL FILE [--output FILE] [flags]"
EPILOG = """\
FILE may be:     and the output, of which the first is also printed without --output:
  .csv .tsv        .csv .json
  .npy .npz        .json .npz .npy
  .json            .json
  .pb              .json .pb

examples:
  onnxserve predict localhost:8001 iris flowers.csv
  onnxserve predict localhost:8001 all-MiniLM-L6-v2 sentences.csv --output vectors.json
  onnxserve predict localhost:8001 resnet:2 image.npy --output scores.npy
"""

# fmt: off
FLAGS = {
    "the server": [
        Flag("api-key", "api_key", values.secret, None, "KEY", "the server's key"),
        Flag("tls-ca", "tls_ca", Path, None, "FILE", "an authority to trust for https://"),
        Flag("timeout", "timeout_s", values.positive_seconds, "120", "SECONDS", "for each request"),
    ],
    "tables": [
        Flag("chunk-rows", "chunk_rows", values.positive_count, "1000", "COUNT",
             "rows in each request; fewer if the model or the server takes fewer"),
        Flag("decimal", "decimal", values.one_of("point", "comma"), None, "MARK",
             "point or comma, where the file leaves it open"),
        Flag("encoding", "encoding", values.encoding, None, "NAME",
             "such as cp1250 or shift_jis (default: Unicode, else Windows-1252)"),
        Flag("truncate", "truncates", values.switch, "false", None,
             "cut texts that are too long for a model that embeds or reranks"),
    ],
}
# fmt: on
# By the suffix of the input: what sends it, and the suffixes that it can write.
_KINDS = {
    ".csv": (tables.predict, (".csv", ".json")),
    ".tsv": (tables.predict, (".csv", ".json")),
    ".npy": (arrays.predict, (".json", ".npz", ".npy")),
    ".npz": (arrays.predict, (".json", ".npz", ".npy")),
    ".json": (bodies.predict_json, (".json",)),
    ".pb": (bodies.predict_protobuf, (".json", ".pb")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server's REST address")
    parser.add_argument("model", metavar="MODEL", help="NAME, or NAME:VERSION")
    parser.add_argument("file", metavar="FILE", type=Path, help="the inputs")
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, help="save the outputs there")
    add_flags(parser, FLAGS)


def run(arguments: argparse.Namespace) -> None:
    given = read_flags([flag for group in FLAGS.values() for flag in group], arguments, os.environ)
    source, target = arguments.file, arguments.output
    if source.suffix.lower() not in _KINDS:
        raise CommandFailed(f"{source} is of no known kind; expected one of {', '.join(_KINDS)}")
    send, suffixes = _KINDS[source.suffix.lower()]
    suffix = target.suffix.lower() if target else suffixes[0]
    if suffix not in suffixes:
        raise CommandFailed(f"the outputs for {source} can be saved as {' or '.join(suffixes)}")
    remote = Remote(arguments.url, given["api_key"], given["timeout_s"], given["tls_ca"])
    name, _, version = arguments.model.partition(":")
    try:
        if target and target.exists() and target.samefile(source):
            raise CommandFailed(f"--output would overwrite {source}")
        metadata = remote.get_json(model_path("/v1", name, version) + "/metadata")
        # One version for all chunks, even if a newer one arrives meanwhile.
        model = name, metadata["model_spec"]["version"]
        signature = metadata["signature"] | {key: metadata[key] for key in ("aliases", "defaults")}
        table = TableOptions(**{flag.setting: given[flag.setting] for flag in FLAGS["tables"]})
        task = metadata["text"]["task"]
        with _output(target) as output:
            send(PredictJob(remote, model, signature, task, source, output, suffix, table))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandFailed(f"{error.filename or source}: {error.strerror}") from None


@contextlib.contextmanager
def _output(target: Path | None) -> Iterator[BinaryIO]:
    """A file appears whole or not at all, so a failure costs no earlier result."""
    if target is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if not target.parent.is_dir():
        raise CommandFailed(f"the folder of {target} does not exist")
    with tempfile.TemporaryDirectory(prefix=".onnxserve-", dir=target.parent) as scratch:
        with Path(scratch, "output").open("wb") as file:
            yield file
        Path(file.name).replace(target)
