"""A request's place in a sequence, for a model with state."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SequenceStep:
    """With a `number`, from 1, a step that got no reply can safely be sent again."""

    id: str | int
    start: bool = False
    end: bool = False
    number: int | None = None

    def headers(self) -> dict[str, str]:
        text = str(self.id)
        if not (text and text.isascii() and text.isprintable() and text == text.strip()):
            raise ValueError("a sequence id must be printable ASCII, with no space at either end")
        given = {"start": self.start, "end": self.end, "step": self.number}
        flags = {f"x-sequence-{name}": str(int(value)) for name, value in given.items() if value}
        return {"x-sequence-id": text, **flags}
