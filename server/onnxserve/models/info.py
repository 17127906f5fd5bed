"""What callers may learn about a loaded model version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from onnxserve.analysis.batch_layout import BatchingVerdict
from onnxserve.analysis.made_up_inputs import Categories, Shapes
from onnxserve.config.model_config import ModelConfig
from onnxserve.control.messages import Placement
from onnxserve.core.signature import Signature


class Task(Protocol):
    """Whether and how a model takes text or pictures. `tasks` makes it, and knows more of it."""

    @property
    def name(self) -> str | None: ...

    @property
    def takes(self) -> str:
        """Either "text" or "pictures", also where it only looks as if it should; or nothing."""

    @property
    def picture_input(self) -> str: ...

    @property
    def output_names(self) -> Sequence[str]: ...

    def described(self) -> dict[str, Any]:
        """For metadata. It has a "reason" if it has no name."""

    def summary(self) -> str:
        """A line for the banner, or nothing."""

    def example(self, model_name: str) -> tuple[str, str] | None:
        """The path and body of a request to try. As for curl, `@NAME` stands for a file."""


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
    task: Task
    categories: Categories  # For the server's own use: callers see them only under `publish`.
    # The path and body of a request to try, which holds nothing that `publish` leaves out.
    public_example: tuple[str, str] | None = None
    made_up_shapes: Shapes | None = None  # Those at which made-up inputs ran, if any did.
    public_made_up_works: bool = False  # They ran with no category that callers may not see.
    has_state: bool = False  # Each request is then a step of a sequence.
    state: Mapping[str, Any] | None = None  # For metadata, where it holds that state itself.

    @property
    def rows_per_run(self) -> int:
        """How many of one request's own texts or pictures may share a run."""
        most = self.config.batching.max_rows if self.batching.active else 1
        return min(most, self.config.max_batch_size or most)

    @property
    def published_categories(self) -> Categories:
        return self.categories if "categories" in self.config.publish else {}
