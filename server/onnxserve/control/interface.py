"""What callers rely on in a version, in a form that the supervisor can compare. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxserve.core.errors import quoted, quoted_list


class Port(NamedTuple):
    """An input or an output."""

    text: str  # Its type, for people.
    kind: str  # Its type, less the shape.
    shape: tuple[int | None, ...] | None  # With None for a variable size, or an unknown rank.
    is_optional: bool = False
    features: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Interface:
    inputs: Mapping[str, Port] = field(default_factory=dict)
    outputs: Mapping[str, Port] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    defaults: frozenset[str] = frozenset()
    task: str | None = None
    takes_pictures: bool = False
    has_state: bool = False
    max_rows: int = 0  # 0 is no limit.


def breaking_changes(old: Interface, new: Interface) -> list[str]:
    """Why `new` would refuse a request that `old` takes, or answer it in another form."""
    changes = [*_of_inputs(old, new), *_of_outputs(old, new)]
    if old.task and new.task != old.task:
        changes.append(f"its task was {old.task}, and is {new.task or 'none'}")
    if old.takes_pictures and not new.takes_pictures:
        changes.append("it no longer takes encoded pictures")
    if old.has_state != new.has_state:
        changes.append(f"it {'now' if new.has_state else 'no longer'} keeps state")
    if new.max_rows and not 0 < old.max_rows <= new.max_rows:
        changes.append(f"max_batch_size was {old.max_rows or 'not set'}, and is {new.max_rows}")
    return changes


def _of_inputs(old: Interface, new: Interface) -> Iterator[str]:
    names = {name: name if name in new.inputs else new.aliases.get(name) for name in old.inputs}
    for name, before in old.inputs.items():
        label = f"input {quoted(name)}"
        if (after := new.inputs.get(names[name] or "")) is None:
            yield f"{label} is gone"
        elif before.kind != after.kind or not _admits(after.shape, before.shape):
            yield f"{label} was {before.text}, and is {after.text}"
        elif before.is_optional and not after.is_optional:
            yield f"{label} is no longer optional"
        elif before.features and before.features != after.features:
            yield (
                f"{label} had the features {quoted_list(before.features)}, "
                f"and has {quoted_list(after.features)}"
            )
        elif lost := [each for each in after.features if each in old.defaults - new.defaults]:
            yield f"{label} no longer has a default for {quoted_list(lost)}"
    for name, after in new.inputs.items():
        if name not in names.values() and not after.is_optional:
            yield f"input {quoted(name)} is new, and required"
    for alias, name in old.aliases.items():
        if name in new.inputs and alias not in new.inputs and new.aliases.get(alias) != name:
            yield f"{quoted(alias)} is no longer a name of input {quoted(name)}"


def _of_outputs(old: Interface, new: Interface) -> Iterator[str]:
    for name, before in old.outputs.items():
        if (after := new.outputs.get(name)) is None:
            yield f"output {quoted(name)} is gone"
        elif before.kind != after.kind or _clash(before.shape, after.shape):
            yield f"output {quoted(name)} was {before.text}, and is {after.text}"


def _admits(outer: tuple[int | None, ...] | None, inner: tuple[int | None, ...] | None) -> bool:
    if outer is None or inner is None:
        return outer is None
    pairs = zip(outer, inner, strict=False)
    return len(outer) == len(inner) and all(size in (None, other) for size, other in pairs)


def _clash(one: tuple[int | None, ...] | None, other: tuple[int | None, ...] | None) -> bool:
    """Exporters leave outputs' sizes open at will, so only what both state can differ."""
    if one is None or other is None:
        return False
    pairs = zip(one, other, strict=False)
    return len(one) != len(other) or any(a != b and None not in (a, b) for a, b in pairs)
