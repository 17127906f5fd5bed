"""What every kind of file is sent with."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from onnxserve.cli.remote import Remote, model_path
from onnxserve.core.errors import printable


@dataclass(frozen=True, slots=True)
class TableOptions:
    columns: tuple[str, ...]
    kept_columns: tuple[str, ...]
    chunk_rows: int
    decimal: str | None
    encoding: str | None
    truncates: bool


@dataclass(frozen=True, slots=True)
class PredictJob:
    remote: Remote
    model: tuple[str, str]  # Its name and version.
    signature: dict[str, Any]  # From its metadata: inputs, outputs, and more of the inputs.
    text_task: str | None  # "embeddings" or "rerank", if it takes text.
    source: Path
    output: BinaryIO
    output_suffix: str
    table: TableOptions

    @property
    def predict_path(self) -> str:
        return model_path("/v1", *self.model) + ":predict"

    @property
    def v2_path(self) -> str:
        return model_path("/v2", *self.model)

    def main_inputs(self) -> list[dict[str, Any]]:
        """Those that a caller must give; or all, if none must be."""
        inputs: list[dict[str, Any]] = self.signature["inputs"]
        return [spec for spec in inputs if not spec["optional"]] or inputs


def say(note: str) -> None:
    """Of a choice that was made for the user."""
    print(printable(f"note: {note}"), file=sys.stderr)
