"""Inputs made from a signature alone, and the search for sizes at which a model runs them.

Warm-up, the batching probe, `inspect` and the console all get theirs here. A healthy model may
still reject them all.
"""

import contextlib
import enum
import heapq
import math
import re
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from onnxserve.core.element_types import BYTES, STRING, ElementType
from onnxserve.core.errors import InvalidInput, ServeError, without_frames
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.tensors import Array, Value
from onnxserve.core.value_types import MapType, SequenceType, TensorType, ValueType

# The values that a column takes, by input and place along its last axis.
Categories = Mapping[tuple[str, int], tuple[str | int, ...]]
Shapes = Mapping[str, tuple[int, ...]]  # By input.
# Runs inputs within that many seconds.
Run = Callable[[dict[str, Value], float], Awaitable[dict[str, Value]]]

MAX_ELEMENTS = 16 * 2**20
SEARCH_TIME_S = 3.0

_MAX_GUESSED_ELEMENTS = 2 * 2**20
# Strides divide by powers of two, and the rest are the usual sizes of images and of sound.
_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128, 224, 256, 384, 512, 640, 1024, 3000, 16000)
# Integers are tokens, and the cost of attention is the square of their number.
_MAX_TOKENS = 512
_GREY_AND_COLOUR = (1, 3)
_MAX_HINTS = 8
_REASON = re.compile(r"rejected the request: (.*) \(inputs: ", re.S)
_CHANNELS_HINT = re.compile(r"kernel channels: (\d{1,4})\b")
_NUMBER = re.compile(r"(?<![\w.-])\d{1,5}(?![\w.])")
_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_?rate", re.I)
_SEGMENT_IDS = re.compile(r"token_?type|segment_?ids", re.I)

_PROBE_SEQUENCE_LENGTH = 16
_PROBE_IMAGE_SIDE = 64
_MAX_PROBE_ELEMENTS = 4 * 2**20


class Found(NamedTuple):
    shapes: Shapes
    inputs: dict[str, Value]
    outputs: dict[str, Value]


class _Form(enum.Enum):
    """Which variable axes take a guess's length. A batch axis is always 1."""

    ALL = enum.auto()
    LAST = enum.auto()
    CHANNELS_FIRST = enum.auto()  # All but axis 1, which has the channels.
    CHANNELS_LAST = enum.auto()
    ONE_PAST_TOKEN = enum.auto()  # None, but a decoder's mask covers that token and the new one.


class _Guess(NamedTuple):
    form: _Form = _Form.ALL
    length: int = 1
    channels: int = 1


def made_up_inputs(
    signature: Signature,
    shapes: Shapes | None = None,
    categories: Categories | None = None,
    max_elements: int = MAX_ELEMENTS,
) -> dict[str, Value]:
    """Without `shapes`, each variable size is 1. None stands for an input that cannot be made."""
    inputs = {
        spec.name: _value(spec.name, spec.type, (shapes or {}).get(spec.name), max_elements)
        for spec in signature.required_inputs
    }
    for (name, place), (category, *_) in (categories or {}).items():
        if isinstance(array := inputs[name], np.ndarray):
            with contextlib.suppress(ValueError, TypeError, OverflowError, IndexError):
                column = array[..., place] if array.ndim > 1 else array
                column[...] = str(category) if array.dtype.hasobject else category
    return inputs


def count_elements(values: Iterable[Value]) -> int:
    def count(value: Value) -> int:
        if isinstance(value, list):
            return count_elements(value)
        return value.size if isinstance(value, np.ndarray) else len(value or ())

    return sum(map(count, values))


async def search(
    signature: Signature,
    categories: Categories,
    run: Run,
    max_elements: int = MAX_ELEMENTS,
    time_s: float = SEARCH_TIME_S,
) -> Found:
    """The smallest of its guesses that runs. Failing that, it raises the error of the first."""
    guesses = _Guesses(signature, min(max_elements, _MAX_GUESSED_ELEMENTS))
    give_up_at, errors = time.monotonic() + time_s, list[ServeError]()
    shapes: Shapes | None = {}
    while shapes is not None and time_s > 0:
        inputs = made_up_inputs(signature, shapes, categories, max_elements)
        if not errors:
            signature.check_inputs(inputs)  # No other size would help.
        try:
            return Found(shapes, inputs, await run(inputs, time_s))
        except ServeError as error:
            errors.append(without_frames(error))
            if not isinstance(error, InvalidInput):
                break  # It lacked time or memory, and the next guess is larger.
        shapes, time_s = guesses.after(str(errors[-1])), give_up_at - time.monotonic()
    raise errors[0]


def distinct_requests(
    signature: Signature, row_inputs: Collection[str], count: int, shapes: Shapes
) -> list[dict[str, Value]]:
    """For a probe: a row each, and none if they would be large. Their sizes are usual ones, or
    those of `shapes`. Every required input must be a tensor of known rank."""
    random = np.random.default_rng(0)
    requests: list[dict[str, Value]] = [{} for _ in range(count)]
    for spec in signature.required_inputs:
        assert isinstance(spec.type, TensorType) and spec.type.shape is not None
        element, has_rows = spec.type.element, spec.name in row_inputs
        usual = _PROBE_IMAGE_SIDE if len(spec.type.shape) > 3 else _PROBE_SEQUENCE_LENGTH
        shape = list(_sized(spec.type, usual if has_rows else 1))
        if spec.name in shapes and spec.type.admits(shapes[spec.name]):
            shape = list(shapes[spec.name])
        shape[:1] = [1] if has_rows else shape[:1]
        if math.prod(shape) > _MAX_PROBE_ELEMENTS:
            return []
        for request in requests:
            values: Array
            if not has_rows or "mask" in spec.name or not element.in_numpy:
                values = np.full(shape, _usual_number(spec.name, element))
            elif element.family == "float":
                values = random.standard_normal(shape)
            elif element.family == "bool" or "type" in spec.name:
                values = random.integers(0, 2, shape)
            else:
                values = random.integers(1, 100, shape)
            values = values.astype(str) if element is STRING else values
            request[spec.name] = values.astype(element.storage).view(element.dtype)
    return requests


class _Guesses:
    """Shapes to try, the smallest first. A refusal often names the size that was expected."""

    def __init__(self, signature: Signature, max_elements: int) -> None:
        self._max_elements = max_elements
        self._tensors = {
            spec.name: spec.type
            for spec in signature.required_inputs
            if isinstance(spec.type, TensorType)
        }
        self._free_axes = _free_axes(signature)
        self._waiting: list[tuple[int, int, Shapes]] = []
        self._seen = {tuple(_sized(each, 1) for each in self._tensors.values())}
        self._hints_left = _MAX_HINTS
        self._channel_counts: set[int] = set()

    def after(self, refusal: str) -> Shapes | None:
        if not self._channel_counts:
            self._add(_Guess(_Form.ONE_PAST_TOKEN))
            self._add_lengths(_LENGTHS)
            self._add_channels(_GREY_AND_COLOUR)
        if self._hints_left and (reason := _REASON.search(refusal)):
            self._hints_left -= 1
            self._add_channels(map(int, _CHANNELS_HINT.findall(reason[1])))
            self._add_lengths(map(int, _NUMBER.findall(reason[1])[:_MAX_HINTS]))
        return heapq.heappop(self._waiting)[-1] if self._waiting else None

    def _add_lengths(self, lengths: Iterable[int]) -> None:
        for length in filter(None, lengths):
            self._add(_Guess(_Form.ALL, length))
            self._add(_Guess(_Form.LAST, length))

    def _add_channels(self, counts: Iterable[int]) -> None:
        for channels in sorted(set(counts) - self._channel_counts - {0}):
            self._channel_counts.add(channels)
            for length in _LENGTHS:
                self._add(_Guess(_Form.CHANNELS_FIRST, length, channels))
                self._add(_Guess(_Form.CHANNELS_LAST, length, channels))

    def _add(self, guess: _Guess) -> None:
        shapes = {name: self._shape(name, guess) for name in self._tensors}
        elements = sum(map(math.prod, shapes.values()))
        if elements <= self._max_elements and tuple(shapes.values()) not in self._seen:
            self._seen.add(tuple(shapes.values()))
            heapq.heappush(self._waiting, (elements, len(self._seen), shapes))

    def _shape(self, name: str, guess: _Guess) -> tuple[int, ...]:
        declared, (form, length, channels) = self._tensors[name], guess
        if declared.element.family != "float":
            length = min(length, _MAX_TOKENS)
        if declared.shape is None:
            return (length,) if form is _Form.LAST else (1, length)
        shape, last = list(_sized(declared, 1)), len(declared.shape) - 1
        for axis in self._free_axes[name]:
            if form is _Form.ONE_PAST_TOKEN:
                shape[axis] += axis == last and "mask" in name and "encoder" not in name
            elif (form is _Form.CHANNELS_FIRST and axis == 1 and last > 1) or (
                form is _Form.CHANNELS_LAST and axis == last > 2
            ):
                shape[axis] = channels
            elif form is not _Form.LAST or axis == last:
                shape[axis] = length
        return tuple(shape)


def _free_axes(signature: Signature) -> dict[str, list[int]]:
    """Each input's variable axes, apart from the batch's."""

    def of(spec: InputSpec, has_batch: bool) -> list[int]:
        shape = (spec.type.shape if isinstance(spec.type, TensorType) else None) or ()
        is_batched = spec.name in signature.batched_inputs and (has_batch or len(shape) > 1)
        return [
            axis
            for axis, size in enumerate(shape)
            if not (isinstance(size, int) or "batch" in str(size).lower())
            and (axis or not is_batched)
        ]

    free = {spec.name: of(spec, True) for spec in signature.required_inputs}
    # Where nothing else can grow, a lone axis may be the samples of a sound.
    return free if any(free.values()) else {s.name: of(s, False) for s in signature.required_inputs}


def _sized(declared: TensorType, variable_size: int) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else variable_size for size in declared.shape or ())


def _usual_number(name: str, element: ElementType) -> int:
    """1 is a valid mask, divisor and size, where 0 is none. But a model may have one segment."""
    if _SEGMENT_IDS.search(name):
        return 0
    return 16000 if _SAMPLE_RATE.fullmatch(name) and element.bits >= 32 else 1


def _value(
    name: str, declared: ValueType, shape: tuple[int, ...] | None, max_elements: int
) -> Value:
    match declared:
        case TensorType(element):
            shape = _sized(declared, 1) if shape is None else shape
            if math.prod(shape) > max_elements:
                return None
            fill = {STRING: "text", BYTES: b"text"}.get(element, _usual_number(name, element))
            return np.full(shape, fill, element.storage).view(element.dtype)
        case SequenceType(item):
            return [_value(name, item, None, max_elements)]
        case MapType(key):
            return {"key" if key is STRING else 1: 1.0}
    return None
