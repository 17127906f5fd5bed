"""What callers may learn about a loaded model version."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxserve.core.batch_layout import BatchingVerdict
from onnxserve.core.model_config import ModelConfig
from onnxserve.core.signature import Signature


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    version: int
    signature: Signature
    properties: Mapping[str, str]  # The model file's own metadata.
    session: Mapping[str, Any]  # Providers and options, as read back from the live session.
    config: ModelConfig
    batching: BatchingVerdict
