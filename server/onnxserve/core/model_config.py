"""How one model is to be served. The supervisor decides it and workers carry it out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ModelConfig:
    concurrency: int | None = None  # Runs at once; None follows the CPU budget.
    samples: tuple[Mapping[str, Any], ...] = ()  # Valid requests: nested lists by input name.
