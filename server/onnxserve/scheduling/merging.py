"""Which requests can run together, and putting their tensors together and apart. Pure."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from onnxserve.analysis.batch_layout import ORDINARY_LIMIT, BatchLayout, Padding
from onnxserve.core.errors import quoted
from onnxserve.core.tensors import Array, Value
from onnxserve.runtime.staging import Room

# Shared inputs are compared by value, which is worth it only for such things as a sample rate.
_MAX_SHARED_BYTES = 1024
# Up to this size, the outputs of a batch may stay alive for as long as one caller's slice does.
_MAX_VIEWED_BYTES = 64 * 1024


class Extent(NamedTuple):
    """The room that a request takes in a batch."""

    key: Hashable  # Requests merge only with those of the same key.
    rows: int
    length: int  # Along the padded axis; 1 if the request is not padded.
    width: int  # Elements for each row and unit of length, over all inputs.
    elements: int


class Steps(NamedTuple):
    """The numbers of rows that batches are rounded to, so that a GPU meets few shapes."""

    rows: Sequence[int]  # Ascending.
    max_bytes: int

    def above(self, rows: int, row_bytes: float) -> int:
        """The first step that holds them. 0 if there is none, or if it would be too large."""
        index = bisect.bisect_left(self.rows, rows)
        step = self.rows[index] if index < len(self.rows) else 0
        return step if step * row_bytes <= self.max_bytes else 0

    def below(self, rows: int) -> int:
        """The last step that they fill. Themselves, if there is none."""
        index = bisect.bisect_right(self.rows, rows)
        return self.rows[index - 1] if index else rows


class RowCountMismatch(Exception):
    """A merged run's outputs cannot be dealt out: the graph does not keep a row for each row."""


class Merger:
    def __init__(self, layout: BatchLayout, padding: Padding | None = None) -> None:
        self.layout = layout
        self.padding = padding
        self.steps: Steps | None = None  # Only once merging has proved safe.
        self._input_count = len(layout.row_inputs) + len(layout.shared_inputs)
        self._fills = padding.fills if padding else {}
        self._trimmed_axes = padding.trimmed_axes if padding else {}

    def extent(self, inputs: Mapping[str, Value], output_names: Sequence[str]) -> Extent | None:
        """None for a request that must run alone. `inputs` have passed the signature's check."""
        return self.extent_if_ordinary(inputs, output_names) if self.is_ordinary(inputs) else None

    def extent_if_ordinary(
        self, inputs: Mapping[str, Value], output_names: Sequence[str]
    ) -> Extent | None:
        if len(inputs) != self._input_count:  # It sets something optional.
            return None
        arrays = cast(Mapping[str, Array], inputs)
        rows, sizes = -1, dict[str, int]()
        for name, size_names in self.layout.row_inputs.items():
            shape = arrays[name].shape
            if rows not in (-1, shape[0]) or 0 in shape:
                return None
            rows = shape[0]
            for size_name, size in zip(size_names, shape[1:], strict=True):
                if sizes.setdefault(size_name, size) != size:
                    return None
        key: list[Hashable] = [tuple(output_names)]
        for name in self.layout.shared_inputs:
            array = arrays[name]
            if array.nbytes > _MAX_SHARED_BYTES:
                return None
            key += (array.shape, _content(array))
        length = self._padded_length(arrays)
        width = 0
        for name in self.layout.row_inputs:
            array = arrays[name]
            is_padded = length and name in self._fills
            key.append((None, *array.shape[2:]) if is_padded else array.shape[1:])
            width += array.size // rows // (length if is_padded else 1)
        return Extent(tuple(key), rows, length or 1, width, rows * (length or 1) * width)

    def merge(
        self, requests: Sequence[Mapping[str, Value]], extents: Sequence[Extent]
    ) -> dict[str, Value]:
        arrays = cast(Sequence[Mapping[str, Array]], requests)
        merged = dict(requests[0])
        lengths = {extent.length for extent in extents}
        for name in self.layout.row_inputs:
            parts = [request[name] for request in arrays]
            if len(lengths) > 1 and name in self._fills:
                merged[name] = _padded(parts, max(lengths), self._fills[name])
            else:
                merged[name] = np.concatenate(parts)
        return merged

    def rounded_rows(self, first: Mapping[str, Value], extents: Sequence[Extent]) -> int:
        """Of the batch, with any filler. `first` is the request of the first extent."""
        rows = sum(extent.rows for extent in extents)
        if self.steps is None:
            return rows
        size_bytes = sum(cast(Array, first[name]).nbytes for name in self.layout.row_inputs)
        unit_bytes = size_bytes / (extents[0].rows * extents[0].length)
        return self.steps.above(rows, unit_bytes * max(each.length for each in extents)) or rows

    def merge_into(
        self,
        arrays_for: Callable[[Mapping[str, Room]], dict[str, Array]],
        requests: Sequence[Mapping[str, Value]],
        extents: Sequence[Extent],
        rows: int,
    ) -> dict[str, Array]:
        """As `merge`, into arrays that are given. Copies of the last row fill it up to `rows`."""
        arrays = cast(Sequence[Mapping[str, Array]], requests)
        lengths = {extent.length for extent in extents}
        fills = self._fills if len(lengths) > 1 else {}
        rooms = {name: Room(array.shape, array.dtype) for name, array in arrays[0].items()}
        for name in self.layout.row_inputs:
            (_, *rest), dtype = rooms[name]
            rest[:1] = [max(lengths)] if name in fills else rest[:1]
            rooms[name] = Room((rows, *rest), dtype)
        merged, used = arrays_for(rooms), sum(extent.rows for extent in extents)
        for name, whole in merged.items():
            if name not in self.layout.row_inputs:
                whole[...] = arrays[0][name]
                continue
            parts = [request[name] for request in arrays]
            if name in fills:
                whole[:used] = fills[name]
                _put_padded(whole, parts)
            else:
                np.concatenate(parts, out=whole[:used])
            whole[used:] = whole[used - 1 : used]
        return merged

    def with_rows(self, request: Mapping[str, Value], rows: int) -> dict[str, Value]:
        """The request, cut or repeated."""
        resized = dict(request)
        for name in self.layout.row_inputs:
            resized[name] = cast(Array, request[name]).take(range(rows), axis=0, mode="wrap")
        return resized

    def may_join(self, stacks: Mapping[str, Array]) -> bool:
        """Whether the values of requests of one shape, stacked on axis 0, let them merge."""
        shared = (stacks[name] for name in self.layout.shared_inputs)
        return self.is_ordinary(stacks) and all(len(set(map(_content, s))) == 1 for s in shared)

    def is_ordinary(self, inputs: Mapping[str, Value]) -> bool:
        """Whether what the graph shows holds for these numbers. A NaN fails the comparison."""
        arrays = cast(Mapping[str, Array], inputs)
        for name in self.layout.checked_inputs:
            if not float(np.abs(arrays[name]).max(initial=0)) <= ORDINARY_LIMIT:
                return False
        return True

    def split(
        self, outputs: Mapping[str, Value], extents: Sequence[Extent], rows: int = 0
    ) -> list[dict[str, Value]]:
        """`rows` is for a batch that ends in filler. Raises RowCountMismatch."""
        bounds = [0, *itertools.accumulate([extent.rows for extent in extents])]
        slices = list(map(slice, bounds, bounds[1:]))
        results: list[dict[str, Value]] = [{} for _ in extents]
        for name, array in require_rows(outputs, rows or bounds[-1]).items():
            shares = list(map(array.__getitem__, slices))
            if trimmed := self._trimmed_axes.get(name):
                shares = _without_padding(shares, trimmed, [extent.length for extent in extents])
            if array.nbytes > _MAX_VIEWED_BYTES:
                shares = [own.copy() for own in shares]
            for result, own in zip(results, shares, strict=True):
                result[name] = own
        return results

    def _padded_length(self, arrays: Mapping[str, Array]) -> int:
        """0 if this request may not be padded."""
        if self.padding is None:
            return 0
        lengths = {arrays[name].shape[1] for name in self._fills}
        # The graph was followed with such a mask. Under another, a token might attend to nothing
        # but what is masked, and then to the padding as well.
        if self.padding.mask is not None and not (arrays[self.padding.mask] == 1).all():
            return 0
        length = lengths.pop()
        return 0 if lengths or length > (self.padding.max_length or length) else length


def require_rows(outputs: Mapping[str, Value], rows: int) -> Mapping[str, Array]:
    for name, array in outputs.items():
        if not isinstance(array, np.ndarray) or array.shape[:1] != (rows,):
            raise RowCountMismatch(f"output {quoted(name)} did not have {rows} rows for as many")
    return cast(Mapping[str, Array], outputs)


def _content(tensor: Any) -> Hashable:
    if isinstance(tensor, str):
        return tensor
    return tuple(tensor.ravel()) if tensor.dtype.hasobject else tensor.tobytes()


def _without_padding(
    shares: list[Array], axes: Sequence[int], lengths: Sequence[int]
) -> list[Array]:
    longest = max(lengths)
    for axis in axes:
        shares = [
            own[(slice(None),) * axis + (slice(length),)] if length < longest else own
            for own, length in zip(shares, lengths, strict=True)
        ]
    return shares


def _padded(parts: Sequence[Array], length: int, fill: float | str) -> Array:
    whole = np.full((sum(map(len, parts)), length, *parts[0].shape[2:]), fill, parts[0].dtype)
    _put_padded(whole, parts)
    return whole


def _put_padded(whole: Array, parts: Sequence[Array]) -> None:
    start = 0
    for part in parts:
        whole[start : start + len(part), : part.shape[1]] = part
        start += len(part)
