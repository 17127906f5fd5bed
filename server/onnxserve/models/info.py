"""What callers may learn about a loaded model version."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from onnxserve.analysis.batch_layout import BatchingVerdict
from onnxserve.analysis.made_up_inputs import Categories, Shapes
from onnxserve.config.model_config import ModelConfig
from onnxserve.control.messages import Placement
from onnxserve.core.signature import Signature


class TextSupport(Protocol):
    """Whether and how a model takes text. The text task makes it, and knows more of it."""

    def described(self) -> dict[str, Any]:
        """For metadata."""

    def summary(self) -> str:
        """A line for the banner, or nothing."""

    def example(self, model_name: str) -> tuple[str, str] | None:
        """The path and body of a request to try."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    version: int
    fingerprint: str  # Changes with whatever may change its answers.
    signature: Signature
    properties: Mapping[str, str]  # The model file's own metadata.
    session: dict[str, Any]  # Providers and options, as read back from the live session.
    config: ModelConfig
    batching: BatchingVerdict
    placement: Placement
    text: TextSupport
    categories: Categories  # For the server's own use: callers see them only under `publish`.
    # The path and body of a request to try, which holds nothing that `publish` leaves out.
    public_example: tuple[str, str] | None = None
    made_up_shapes: Shapes | None = None  # Those at which made-up inputs ran, if any did.
    public_made_up_works: bool = False  # They ran with no category that callers may not see.

    @property
    def published_categories(self) -> Categories:
        return self.categories if "categories" in self.config.publish else {}
