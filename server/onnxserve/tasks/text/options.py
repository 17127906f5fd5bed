"""What a request may say about how its texts are read."""

from dataclasses import dataclass
from typing import Literal

from onnxserve.tasks.text.prompts import PromptChoice


@dataclass(frozen=True, slots=True)
class TextOptions:
    """None leaves it to the model's settings."""

    prompt: PromptChoice | None
    truncate: bool | None
    cut_side: Literal["left", "right"] | None
    max_length: int | None
    length_member: str = ""  # The one that gave `max_length`.
    max_second_length: int | None = None  # The tokens that are kept of a pair's second text.
