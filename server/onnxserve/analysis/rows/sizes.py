"""Sizes as products of a number and of symbols. One symbol is the number of rows."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_ROWS = "#rows"
_SIGNED = "#signed"
_AT_MOST = "#at most"


class RowsMayMix(Exception):
    """The message says how, and follows the node's name."""


class Size(NamedTuple):
    factor: int
    symbols: tuple[str, ...] = ()  # Sorted.

    @property
    def has_rows(self) -> bool:
        return _ROWS in self.symbols

    @property
    def number(self) -> int | None:
        return None if self.symbols else self.factor

    @property
    def is_from_inputs(self) -> bool:
        """Whether it is made only of the inputs' own sizes, with no unknown among them."""
        return all(each == _ROWS or not each.startswith("#") for each in self.symbols)

    @property
    def is_never_negative(self) -> bool:
        return self.factor >= 0 and not any(each.startswith(_SIGNED) for each in self.symbols)


ROWS = Size(1, (_ROWS,))
ONE = Size(1)


def named(name: str) -> Size:
    """A size of an input. Requests that are merged all have the same one."""
    return Size(1, (f":{name}",))


def unknown(*origin: object, is_signed: bool = False) -> Size:
    """Some size that does not depend on the number of rows. Equal origins give equal sizes."""
    return Size(1, (f"{_SIGNED if is_signed else '#'}{_digest(origin)}",))


def at_most(size: Size, *origin: object) -> Size:
    """An unknown size that is known not to exceed `size`."""
    return Size(1, (f"{_AT_MOST}{_digest(size)} {_digest(origin)}",))


def product(sizes: Iterable[Size]) -> Size:
    factor, symbols = 1, list[str]()
    for size in sizes:
        factor *= size.factor
        symbols += size.symbols
    if symbols.count(_ROWS) > 1:
        raise RowsMayMix("pairs every row with every other")
    return Size(factor, tuple(sorted(symbols)) if factor else ())


def exact_quotient(whole: Size, part: Size) -> Size | None:
    left = Counter(whole.symbols)
    left.subtract(part.symbols)
    if not part.factor or whole.factor % part.factor or min(left.values(), default=0) < 0:
        return None
    return Size(whole.factor // part.factor, tuple(sorted(left.elements())))


def total(sizes: Iterable[Size]) -> Size:
    terms = [size for size in sizes if size.factor]
    if len({term.symbols for term in terms}) <= 1:
        factor = sum(term.factor for term in terms)
        return Size(factor, terms[0].symbols if factor else ())
    if any(term.has_rows for term in terms):
        raise RowsMayMix("adds to the number of rows")
    return unknown("sum", sorted(terms), is_signed=not all(t.is_never_negative for t in terms))


def broadcast(first: Size, second: Size) -> Size:
    if first == second or second == ONE:
        return first
    if first == ONE:
        return second
    if first.has_rows or second.has_rows:
        raise RowsMayMix("lines the rows up with an axis that is not the batch axis")
    for one, other in ((first, second), (second, first)):
        is_bounded = other.factor == 1 and len(other.symbols) == 1
        if one.number is not None or (
            is_bounded and other.symbols[0].startswith(f"{_AT_MOST}{_digest(one)}")
        ):
            return one
    return unknown("broadcast", sorted((first, second)))


def _digest(origin: object) -> str:
    return hashlib.blake2b(repr(origin).encode(errors="replace"), digest_size=10).hexdigest()
