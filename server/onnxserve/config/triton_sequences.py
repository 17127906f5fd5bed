"""Translates config.pbtxt's `sequence_batching`."""

from collections.abc import Callable
from typing import Any

from onnxserve.config.checks import ConfigError, wrong
from onnxserve.config.model_config import Folder, is_inner_path
from onnxserve.config.pbtxt import Message
from onnxserve.config.state_config import (
    END,
    READY,
    SEQUENCE_ID,
    START,
    TritonControl,
    TritonSequences,
    TritonState,
)
from onnxserve.core.errors import quoted

_DEFAULT_IDLE_MICROSECONDS = 1_000_000
_INITIAL_STATE_FOLDER = "initial_state"
# In the order of their numbers.
CONTROL_KINDS = {
    "CONTROL_SEQUENCE_START": START,
    "CONTROL_SEQUENCE_READY": READY,
    "CONTROL_SEQUENCE_END": END,
    "CONTROL_SEQUENCE_CORRID": SEQUENCE_ID,
}
PAIR_FIELDS = {"int32": "int32_false_true", "float32": "fp32_false_true", "bool": "bool_false_true"}
_ID_TYPES = ("uint64", "int64", "uint32", "int32", "string")
_BOOLS = dict.fromkeys(("true", "True", "t", "1"), 1) | dict.fromkeys(
    ("false", "False", "f", "0"), 0
)

# Gives the name of the element type in a block's `data_type`, or nothing.
ElementName = Callable[[Message], str]


def sequence_settings(block: Message) -> dict[str, Any]:
    """For the key `sequences`."""
    idle = block.integer("max_sequence_idle_microseconds") or _DEFAULT_IDLE_MICROSECONDS
    return {"idle_timeout_s": idle / 1e6}


def delay_microseconds(block: Message) -> int:
    strategies = (block.message(name) for name in ("direct", "oldest"))
    return max(each.integer("max_queue_delay_microseconds") for each in strategies)


def read_sequences(block: Message, folder: Folder, element_name: ElementName) -> TritonSequences:
    if block.switch("iterative_sequence"):
        raise ConfigError("it has an iterative_sequence, and one request gets one reply here")
    states: dict[str, TritonState] = {}
    controls: dict[str, TritonControl] = {}

    def new_name(entry: Message, field: str) -> str:
        if not (name := entry.text(field)):
            raise ConfigError(f"{entry.key(field)} is missing")
        if name in states or name in controls:
            raise ConfigError(f"{block.path} has the input {quoted(name)} twice")
        return name

    for entry in block.messages("state"):
        name = new_name(entry, "input_name")
        states[name] = _state(entry, f"the state {quoted(name)}", folder, element_name)
    for entry in block.messages("control_input"):
        name = new_name(entry, "name")
        if len(listed := entry.messages("control")) != 1:
            raise ConfigError(f"the control_input {quoted(name)} needs exactly one control")
        controls[name] = _control(listed[0], f"the control_input {quoted(name)}", element_name)
    return TritonSequences(states, controls)


def _state(entry: Message, label: str, folder: Folder, element_name: ElementName) -> TritonState:
    if not (output := entry.text("output_name")):
        raise ConfigError(f"{label} has no output_name")
    element, dims = element_name(entry), tuple(entry.integers("dims"))
    if not (listed := entry.messages("initial_state")):
        return TritonState(output, element, dims)
    if len(listed) > 1:
        raise ConfigError(f"{label} has more than one initial_state")
    initial = listed[0]
    initial.text("name")
    initial_dims, file = tuple(initial.integers("dims")), initial.text("data_file")
    if element_name(initial) not in ("", element) and element:
        raise ConfigError(f"{label} and its initial_state have different data types")
    if len(initial_dims) != len(dims) or not all(
        size >= 0 and allowed in (-1, size)
        for size, allowed in zip(initial_dims, dims, strict=True)
    ):
        where = f"the initial_state's dims of {label}"
        raise wrong(where, list(initial_dims), f"fixed sizes that fit {list(dims)}")
    if file and not is_inner_path(file):
        raise wrong("data_file", file, f"a path inside the folder {_INITIAL_STATE_FOLDER}")
    if not (file or initial.has("zero_data")):
        raise ConfigError(f"the initial_state of {label} needs zero_data or data_file")
    initial.switch("zero_data")
    data = folder.read_bytes(f"{_INITIAL_STATE_FOLDER}/{file}") if file else None
    return TritonState(output, element, dims, initial_dims, data)


def _control(control: Message, label: str, element_name: ElementName) -> TritonControl:
    kind = CONTROL_KINDS[control.choice("kind", tuple(CONTROL_KINDS))]
    if control.is_unread("kind"):
        raise wrong(control.key("kind"), control.text("kind"), f"one of {', '.join(CONTROL_KINDS)}")
    if kind == SEQUENCE_ID:
        if (element := element_name(control)) not in _ID_TYPES:
            raise ConfigError(f"{label} needs a data_type that is one of {', '.join(_ID_TYPES)}")
        return TritonControl(kind, element)
    given = [element for element, field in PAIR_FIELDS.items() if control.has(field)]
    if len(given) != 1 or len(words := control.texts(field := PAIR_FIELDS[given[0]])) != 2:
        raise ConfigError(f"{label} needs two values in one of {', '.join(PAIR_FIELDS.values())}")
    try:
        if given == ["int32"]:
            pair: list[float] = [*control.integers(field)]
        else:
            pair = [_BOOLS[w] if given == ["bool"] else float(w.removesuffix("f")) for w in words]
    except (KeyError, ValueError):
        raise wrong(control.key(field), words, f"two values of the type {given[0]}") from None
    return TritonControl(kind, given[0], tuple(pair))
