"""What a config says of an ensemble or a Python model: its signature, and its steps."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from onnxserve.config import checks
from onnxserve.config.checks import Expected, Named, Refusal, Text
from onnxserve.core.errors import quoted

GRAPH, ENSEMBLE, PYTHON = "graph", "ensemble", "python"

_ELEMENT_NAMES = (
    *(f"float{bits}" for bits in (16, 32, 64)),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "string", "bytes"),
)
TYPE_START = rf"({'|'.join(_ELEMENT_NAMES)}) *\["
_SIZE = r" *(?:[0-9]{1,18}|-1|\?|[A-Za-z_][A-Za-z0-9_]*) *"
_TYPE = rf"^ *{TYPE_START}( *|\.\.\.|{_SIZE}(?:,{_SIZE})*)\] *(, *optional *)?$"
_STEP_KEYS = ("model", "version", "inputs", "outputs")


@dataclass(frozen=True, slots=True)
class Declared:
    """An input or output, written as the banner writes it: `float32[batch, 4], optional`."""

    element_name: str
    shape: tuple[int | str | None, ...] | None  # None is any rank.
    is_optional: bool = False


def _declared(text: Any) -> Declared:
    if not (match := re.match(_TYPE, text)):
        raise ValueError
    sizes = [size.strip() for size in match[2].split(",") if size.strip()]
    shape = tuple(None if it in ("?", "-1") else int(it) if it.isdigit() else it for it in sizes)
    return Declared(match[1], None if sizes == ["..."] else shape, bool(match[3]))


def _step(value: Any) -> dict[str, Any]:
    given = checks.known_keys(_STEP_KEYS, value)
    if "model" not in given or "outputs" not in given:
        raise Refusal("a step with `model` and `outputs`")
    return given


def _tensor_names(value: Any) -> Any:
    """In a list, each of the model's names is also the ensemble's."""
    if isinstance(value, dict):
        return value
    return {name: name for name in map(checks.as_text, checks.as_list(value))}


# fmt: off
_TYPE_WORDS = 'a type such as "float32[batch, 4]", "string[batch]" or "bytes[batch]"'
_TYPE_SCHEMA = {"type": "string", "pattern": _TYPE}
DeclaredInput = Annotated[Any, Expected(_TYPE_WORDS, _declared, written=_TYPE_SCHEMA)]
DeclaredOutput = Annotated[Any, Expected(
    f"{_TYPE_WORDS}, and not optional", _declared, holds=lambda it: not it.is_optional,
    written=_TYPE_SCHEMA)]
_TensorNames = Annotated[Named[Text], Expected(
    "a mapping from the model's names to the ensemble's", _tensor_names,
    written=Named[Text] | list[Text] | Text)]
_Version = Annotated[int, checks.whole_number(0, 10**18)]
# fmt: on


@dataclass(frozen=True, slots=True)
class Step:
    model: Text
    outputs: _TensorNames  # The ensemble's name for each of the model's that it uses.
    inputs: _TensorNames = field(default_factory=dict)
    version: _Version | None = None  # None is the highest that serves.


WrittenStep = Annotated[Step, Expected("a step", _step)]


def step_label(number: int, step: Step) -> str:
    version = "" if step.version is None else f" version {step.version}"
    return f"step {number} (model {quoted(step.model)}{version})"
