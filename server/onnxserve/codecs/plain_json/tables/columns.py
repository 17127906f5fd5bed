"""Decides which of a table's columns feed which input, and makes instances of its rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from onnxserve.core.errors import InvalidInput, quoted, quoted_list
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.value_types import MapType, TensorType, present_type

# From an input's cells, row after row, to their values as JSON would have them.
ReadCells = Callable[[list[Any], InputSpec], list[Any]]
# What pandas calls an index that has become a column, in `reset_index` and in `read_csv`.
_INDEX_NAME = re.compile(r"index|level_0|Unnamed: 0(?:\.[0-9]+)?")


class Feed(NamedTuple):
    """The columns of one input."""

    spec: InputSpec
    places: Sequence[int | None]  # None for a feature that is left to its default.
    is_spread: bool  # Each cell is one element of the input's row, and not all of that row.
    keys: Sequence[str] = ()  # Of a map.


def match_columns(names: Sequence[str], signature: Signature) -> list[Feed]:
    """By name, as keyed rows are, or in order where the names can say nothing more than that."""
    if spec := _only_map(signature):
        _refuse_repeats(names, names)
        return [Feed(spec, range(len(names)), True, names)]
    known = known_names(names, signature)
    if None in known and (
        is_numbered(names) or takes_any_names([each for each in known if each], names, signature)
    ):
        _refuse_misleading_order(names)
        return columns_in_order(len(names), signature)
    if None in known:
        raise InvalidInput(
            f"unknown column {quoted(names[known.index(None)])}; {expected_columns(signature)}"
        )
    _refuse_repeats(names, known)
    place_of = {name: place for place, name in enumerate(known)}
    feeds = []
    for spec in signature.inputs.values():
        if any(feature in place_of for feature in spec.features):
            if spec.name in place_of and spec.name not in spec.features:
                raise InvalidInput(f"{spec.label} has a column of its own, and some for features")
            for feature in spec.features:
                if feature not in place_of and feature not in signature.defaults:
                    raise _missing(feature, signature)
            feeds.append(Feed(spec, list(map(place_of.get, spec.features)), True))
        elif spec.name in place_of:
            feeds.append(Feed(spec, [place_of[spec.name]], False))
        elif not spec.optional:
            raise _missing(spec.name, signature)
    return feeds


def columns_in_order(count: int, signature: Signature) -> list[Feed]:
    """They fill all the inputs, or else the required ones, in the model's order."""
    for specs in (list(signature.inputs.values()), signature.required_inputs):
        widths = list(map(row_width, specs))
        if widths == [None] and not _only_map(signature):
            return [Feed(specs[0], range(count), True)]
        if None not in widths and sum(filter(None, widths)) == count:
            feeds, start = [], 0
            for spec, width in zip(specs, filter(None, widths), strict=True):
                feeds.append(Feed(spec, range(start, start + width), width > 1))
                start += width
            return feeds
    raise InvalidInput(f"the table has {counted(count, 'column')}; {expected_columns(signature)}")


def known_names(names: Sequence[str], signature: Signature) -> list[str | None]:
    """The model's own name for each. Case and outer spaces count only where names differ so."""
    exact = [name if name in signature.features else signature.find_input(name) for name in names]
    if None not in exact:
        return exact
    own = {name: name for name in (*signature.inputs, *signature.features)}
    folded: dict[str, set[str]] = {}
    for name, meant in (own | dict(signature.aliases)).items():
        folded.setdefault(name.casefold(), set()).add(meant)

    def find(name: str) -> str | None:
        meant = folded.get(name.casefold(), set())
        if len(meant) == 1:
            return next(iter(meant))
        return signature.find_input(name) or (None if meant else signature.find_input(name.lower()))

    return [found or find(name.strip()) for name, found in zip(names, exact, strict=True)]


def is_numbered(names: Sequence[str]) -> bool:
    """As pandas names the columns of a frame that was made from an array."""
    return all(name == str(place) for place, name in enumerate(names))


def is_shuffled(names: Sequence[str]) -> bool:
    """Whether they are those numbers in another order."""
    return set(names) == set(map(str, range(len(names)))) and not is_numbered(names)


def takes_any_names(known: Sequence[str], names: Sequence[str], signature: Signature) -> bool:
    """Whether the model is one matrix with no names for its columns. `known` are the others'."""
    if len(signature.required_inputs) != 1 or (spec := signature.required_inputs[0]).features:
        return False
    # The columns x, y and z may be meant for an input that is itself called x.
    return not known or (list(known) == [spec.name] and row_width(spec) == len(names))


def row_width(spec: InputSpec) -> int | None:
    """None unless the input is a column, or a fixed number of them."""
    declared = present_type(spec.type)
    match declared.shape if isinstance(declared, TensorType) else None:
        case (_,):
            return 1
        case (_, int(width)) if width:
            return width
    return len(spec.features) or None


def expected_columns(signature: Signature) -> str:
    specs = list(signature.inputs.values())
    if all(spec.features or row_width(spec) == 1 for spec in specs):
        names = [name for spec in specs for name in spec.features or [spec.name]]
        return f"the model's columns are {quoted_list(names)}"
    if len(specs) == 1:
        return f"the model's {specs[0].label} is {specs[0].type}"
    return f"the model's inputs are {quoted_list(signature.inputs)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def instances_of(
    rows: Sequence[Sequence[Any]], feeds: Sequence[Feed], signature: Signature, read: ReadCells
) -> list[Any]:
    columns = [_items(rows, feed, read) for feed in feeds]
    if len(signature.inputs) == 1 and feeds[0].is_spread:
        return columns[0]
    names = [feed.spec.name for feed in feeds]
    return [dict(zip(names, items, strict=True)) for items in zip(*columns, strict=True)]


def _items(rows: Sequence[Sequence[Any]], feed: Feed, read: ReadCells) -> list[Any]:
    """What the input has for each row."""
    given = [place for place in feed.places if place is not None]
    picked = map(itemgetter(*given), rows)
    values = read(list(chain.from_iterable(picked) if given[1:] else picked), feed.spec)
    if not feed.is_spread:
        return values
    unread = iter(values)
    if len(given) < len(feed.places):  # A null takes its feature's default.
        return [[None if at is None else next(unread) for at in feed.places] for _ in rows]
    items = zip(*[unread] * len(given), strict=True)
    if feed.keys:
        return [{feed.spec.name: dict(zip(feed.keys, each, strict=True))} for each in items]
    return list(map(list, items))


def _only_map(signature: Signature) -> InputSpec | None:
    """As a DictVectorizer's input is. The names of the columns are its keys."""
    specs: Mapping[str, InputSpec] = signature.inputs
    first = next(iter(specs.values()), None)
    return first if first and len(specs) == 1 and isinstance(first.type, MapType) else None


def _refuse_misleading_order(names: Sequence[str]) -> None:
    """For columns that are about to be taken in order, whatever their names."""
    if index := next(filter(_INDEX_NAME.fullmatch, names), None):
        raise InvalidInput(
            f"the column {quoted(index)} has the name that pandas gives to an index, and would be "
            "taken for a feature; drop it, or rename it if it is one"
        )
    if is_shuffled(names):
        raise InvalidInput(
            f"the columns {quoted_list(names)} could be meant in this order or in that of their "
            "numbers; put them in the model's order, and number them from 0"
        )


def _refuse_repeats(names: Sequence[str], meanings: Sequence[str | None]) -> None:
    seen = set()
    for name, meaning in zip(names, meanings, strict=True):
        if meaning in seen:
            raise InvalidInput(f"the table has the column {quoted(name)} twice")
        seen.add(meaning)


def _missing(name: str, signature: Signature) -> InvalidInput:
    return InvalidInput(
        f"the table has no column for {quoted(name)}; {expected_columns(signature)}"
    )
