"""Instances that do not stack into one tensor. Each is answered as if it had been sent alone.

Those of one shape are still read together. If that fails, each is read alone for its own error.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxserve.codecs.json_values.null_answers import refuse_hidden, refuse_nan, with_witnesses
from onnxserve.codecs.json_values.nulls import Gaps
from onnxserve.codecs.json_values.number_lists import NumberList
from onnxserve.codecs.json_values.tensors import Ragged
from onnxserve.codecs.plain_json.options import read_options
from onnxserve.codecs.plain_json.reading import is_keyed_by_input, read_request
from onnxserve.codecs.plain_json.writing import require_rows, write_rows
from onnxserve.core.errors import InvalidInput, ServeError
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.tensors import MAX_RANK, Stack, first_of, total_bytes
from onnxserve.core.value_types import Dimension, TensorType, present_type
from onnxserve.flow.codec import Part
from onnxserve.flow.request import Reply
from onnxserve.models.info import ModelInfo

# Rows are sorted by shape a few thousand at a time, since they are Python's own objects meanwhile.
_VALUES_AT_ONCE = 256 * 1024
_VALUES_PER_ROW = 32  # What a row counts for beyond its own.
# By the time that it takes to read a row whose shape no other has.
_JSON_BYTES_PER_ROW = 2000
# Outputs up to this size take less memory as text, and little time to write on the event loop.
_WRITTEN_AT_ONCE_BYTES = 16 * 1024
# Where a message speaks of the only row of a request; or text in quotes, which is the caller's.
_ONLY_ROW = re.compile(r"""( at |instances)\[0\]|(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


def may_be_unequal_rows(error: InvalidInput, document: Any, signature: Signature) -> bool:
    """False where the model takes no such rows, so that `error` tells of a mistake."""
    if not isinstance(error, Ragged) or len(document.get("instances", ())) < 2:
        return False
    ragged = [spec for spec in signature.inputs.values() if spec.label == error.label]
    return any(_is_variable(_shape(spec)[1:]) for spec in ragged) and all(
        spec.name in signature.batched_inputs and _is_variable(_shape(spec)[:1])
        for spec in (*ragged, *signature.required_inputs)
    )


class _Alike(NamedTuple):
    rows: list[int]  # Their places among the instances.
    part: Part
    gaps: Sequence[Gaps]


class UnequalRows:
    """A `Work`, whose members are the instances."""

    answer_cost = 1

    def __init__(
        self,
        document: dict[str, Any],
        size_bytes: int,
        info: ModelInfo,
        reword: Callable[[ServeError], ServeError] | None,
    ) -> None:
        self._reword = reword or (lambda error: error)
        self._instances, self._info = document["instances"], info
        self._signature = signature = info.signature
        self._wanted = signature.select_outputs(read_options(document, signature))
        count, most = len(self._instances), info.config.max_batch_size
        if 0 < most < count:  # Or a request would be refused only when its rows happen to match.
            raise InvalidInput(f"the request has {count} rows; max_batch_size is {most}")
        self.size, self.work_bytes = size_bytes, size_bytes + count * _JSON_BYTES_PER_ROW
        self._places: list[tuple[list[int], Sequence[Gaps]]] = []  # Of each part.
        self._texts: list[bytes] = []
        self._unwritten: list[tuple[list[int], Mapping[str, Stack]]] = []

    def prepare(self, check_wanted: Callable[[], None]) -> list[Part]:
        """Smallest first, so that those of nearly the same length can be padded together."""
        instances, self._instances = self._instances, ()
        found: list[_Alike] = []
        for rows, items in _by_shape(instances, self._signature):
            check_wanted()
            try:
                found.append(self._read(rows, items))
            except InvalidInput:
                for row, item in zip(rows, items, strict=True):
                    check_wanted()
                    found.append(self._read_alone(row, item))
        found.sort(key=lambda each: total_bytes(each.part.stacks) / len(each.rows))
        self._places = [(each.rows, each.gaps) for each in found]
        self._texts = [b""] * len(instances)
        return [each.part for each in found]

    def keep(self, index: int, members: range, outputs: Mapping[str, Stack]) -> int:
        rows, gaps = self._places[index]
        wanted, member = {name: outputs[name] for name in self._wanted}, members[0]
        try:
            require_rows(wanted, self._signature, 1)
            for at, member in enumerate(members) if gaps else ():
                own = {name: first_of(stack[at : at + 1]) for name, stack in outputs.items()}
                refuse_nan([each.of_row(member) for each in gaps], own, self._signature)
        except InvalidInput as error:
            raise self.blame(index, member, error) from None
        rows, size_bytes = rows[members.start : members.stop], total_bytes(wanted)
        if size_bytes > _WRITTEN_AT_ONCE_BYTES:
            self._unwritten.append((rows, wanted))
        else:
            self._write(rows, wanted)
        return size_bytes

    def blame(self, index: int, member: int, error: ServeError) -> ServeError:
        return self._reword(_of_row(error, self._places[index][0][member]))

    def reply(self) -> Reply:
        while self._unwritten:
            self._write(*self._unwritten.pop())
        texts, self._texts = self._texts, []
        texts[0] = b'{"predictions":[' + texts[0]
        texts[-1] += b"]}"
        return Reply(b",".join(texts))

    def _write(self, rows: list[int], outputs: Mapping[str, Stack]) -> None:
        for row, text in zip(rows, write_rows(outputs, self._signature, 1), strict=True):
            self._texts[row] = text

    def _read(self, rows: list[int], items: list[Any]) -> _Alike:
        signature = self._signature
        plain = read_request({"instances": items}, signature, self._info.categories)
        stacks: dict[str, Stack] = {
            name: value[:, None] if isinstance(value, np.ndarray) else [value] * len(rows)
            for name, value in plain.inputs.items()
        }
        signature.check_inputs({name: first_of(stack) for name, stack in stacks.items()})
        refuse_hidden(plain.gaps)
        computed = with_witnesses(self._wanted, signature) if plain.gaps else self._wanted
        return _Alike(rows, Part(stacks, len(rows), computed), plain.gaps)

    def _read_alone(self, row: int, item: Any) -> _Alike:
        try:
            return self._read([row], [item])
        except InvalidInput as error:
            raise self._reword(_of_row(error, row)) from None


def _by_shape(
    instances: Sequence[Any], signature: Signature
) -> Iterator[tuple[list[int], list[Any]]]:
    """Places and instances that seem alike. Reading them shows whether they are."""
    is_keyed, value_count = is_keyed_by_input(instances[0], signature), 0
    by_form: dict[Hashable, tuple[list[int], list[Any], int]] = {}
    keys: tuple[str, ...]
    lengths: tuple[tuple[int, ...] | None, ...]
    for row, item in enumerate(instances):
        if type(item) is not dict:
            keys, lengths = (), (_first_lengths(item),)
        elif is_keyed or not is_keyed_by_input(item, signature):
            keys, lengths = tuple(item), tuple(map(_first_lengths, item.values()))
        else:
            raise InvalidInput(f"instances[{row}] is an object, and the first is not")
        if (alike := by_form.get((keys, lengths))) is None:
            own_count = _VALUES_PER_ROW + sum(math.prod(each or ()) for each in lengths)
            by_form[keys, lengths] = alike = [], [], own_count
        alike[0].append(row)
        alike[1].append(item)
        if (value_count := value_count + alike[2]) > _VALUES_AT_ONCE:
            yield from (each[:2] for each in by_form.values())
            by_form, value_count = {}, 0
    yield from (each[:2] for each in by_form.values())


def _first_lengths(item: Any) -> tuple[int, ...] | None:
    """Of a list, of its first item, and so on. None for null, which may stand for a default."""
    if item is None:
        return None
    lengths: tuple[int, ...] = ()
    while type(item) is list and len(lengths) <= MAX_RANK:
        lengths, item = (*lengths, len(item)), item[0] if item else None
    return (*lengths, *item.shape) if type(item) is NumberList else lengths


def _of_row(error: ServeError, row: int) -> ServeError:
    """An error that a request of that row alone gets, with the row's true place."""
    name = f"instances[{row}]"
    message = _ONLY_ROW.sub(lambda found: found[2] or f"{found[1]}[{row}]", str(error))
    return type(error)(message if name in message else f"{name}: {message}")


def _shape(spec: InputSpec) -> Sequence[Dimension]:
    """A shape that is not declared is variable in its rows and in what they hold."""
    declared = present_type(spec.type)
    if not isinstance(declared, TensorType):
        return ()
    return ("?", "?") if declared.shape is None else declared.shape


def _is_variable(sizes: Sequence[Dimension]) -> bool:
    return not all(isinstance(size, int) for size in sizes)
