"""What every kind of file is sent with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from onnxserve.cli.files.waiting import patiently
from onnxserve.cli.remote import JSON, Refused, Remote, model_path
from onnxserve.config.checks import Expected, one_of, whole_number
from onnxserve.config.flags import flag_group
from onnxserve.config.settings import Count, Name, Switch
from onnxserve.core.errors import CommandFailed
from onnxserve.core.names import FINGERPRINT_HEADER

_NOT_FOUND, _CONFLICT = 404, 409
_ABOUT_INPUTS = ("aliases", "defaults", "categories")
_table = flag_group("tables")
# Unlike a look-up, encoding refuses codecs such as `base64`.
_Codec = Annotated[str, Expected("an encoding such as utf-8 or cp1250", holds="a".encode)]
_Separator = Annotated[
    str,
    Expected(
        "one character, or tab, space or none",
        holds=re.compile(r'[^"\r\n]|tab|\\t|space|none').fullmatch,
        metavar="MARK",
    ),
]


# fmt: off
@dataclass(frozen=True, slots=True)
class TableOptions:
    """None means that the user has not said."""

    columns: tuple[Name, ...] = _table(
        (), "send this column, or with INPUT=NAME as that input", "column")
    kept_columns: tuple[Name, ...] = _table((), "copy this column into the output", "keep")
    chunk_rows: Count | None = _table(
        None, "rows in each request; fewer if the model or the server takes fewer (default: 1000)")
    separator: _Separator | None = _table(
        None, "between columns, such as ';', tab or none (default: found in the file)")
    header_row: Annotated[int, whole_number(0)] | None = _table(
        None, "the row that names the columns, or 0 if none does; rows above it are skipped",
        metavar="NUMBER")
    footer_rows: Annotated[int, whole_number(0)] | None = _table(
        None, "filled rows at the end to skip, such as totals; 0 scores whatever looks like them")
    empty_rows: Annotated[str, one_of("skip", "score", metavar="WHAT")] | None = _table(
        None, "skip or score, for an empty row that may be an example")
    pads_short_rows: Switch = _table(
        False, "take the cells that a row lacks at its end for empty", "pad-short-rows")
    spaces: Annotated[str, one_of("strip", "keep", metavar="WHAT")] | None = _table(
        None, "strip or keep those around text, for a model that was trained with them")
    quotes: Annotated[str, one_of("csv", "text", metavar="WHAT")] | None = _table(
        None, "csv if double quotes enclose cells, or text if they are part of them")
    decimal: Annotated[str, one_of("point", "comma", metavar="MARK")] | None = _table(
        None, "point or comma, where the file leaves it open")
    encoding: _Codec | None = _table(
        None, "such as cp1252 or shift_jis (default: UTF-8 or UTF-16)")
    truncates: Switch = _table(
        False, "cut texts that are too long for the model", "truncate")
# fmt: on


class Request(NamedTuple):
    path: str
    body: bytes
    headers: Mapping[str, str] = JSON


@dataclass(frozen=True, slots=True)
class PredictJob:
    remote: Remote
    model: tuple[str, str]  # Its name and version.
    fingerprint: str
    signature: dict[str, Any]  # From its metadata: inputs, outputs, and more of the inputs.
    task: str | None  # The model's, if it has one for this kind of file.
    parameters: dict[str, Any]  # For the task.
    table: TableOptions
    output_suffix: str = ".json"
    takes_rejects: bool = False  # Otherwise a row that does not fit ends the job.
    wait_s: float = 0  # For a server that has gone away.

    @classmethod
    def of(cls, remote: Remote, name: str, metadata: dict[str, Any], **rest: Any) -> "PredictJob":
        """One model answers all its requests, even if another arrives meanwhile."""
        signature = metadata["signature"] | {key: metadata[key] for key in _ABOUT_INPUTS}
        model = name, metadata["model_spec"]["version"]
        return cls(remote, model, metadata["fingerprint"], signature, **rest)

    @property
    def predict_path(self) -> str:
        return model_path("/v1", *self.model) + ":predict"

    @property
    def v2_path(self) -> str:
        return model_path("/v2", *self.model)

    @property
    def task_path(self) -> str:
        return model_path("", *self.model)

    def with_signature(self, signature: dict[str, Any]) -> "PredictJob":
        return replace(self, signature=signature)

    def post(self, path: str, body: bytes, headers: Mapping[str, str] = JSON) -> bytes:
        """Only the model that the job began with answers."""
        pinned = {**headers, FINGERPRINT_HEADER.decode(): self.fingerprint}
        try:
            return patiently(lambda: self.remote.post(path, body, pinned), self.wait_s).body
        except Refused as refusal:
            if refusal.status not in (_NOT_FOUND, _CONFLICT):
                raise
            raise CommandFailed(
                f"the model was replaced or removed meanwhile ({refusal.reason}); "
                "run this again, so that one model scores all rows"
            ) from None

    def main_inputs(self) -> list[dict[str, Any]]:
        """Those that a caller must give; or all, if none must be."""
        inputs: list[dict[str, Any]] = self.signature["inputs"]
        return [spec for spec in inputs if not spec["optional"]] or inputs
