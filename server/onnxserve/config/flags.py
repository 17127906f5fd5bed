"""A field that is made with a `flag_group` is a flag, its variable and a row of the reference."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from onnxserve.config.model_config import ModelConfig, keys_of
from onnxserve.core.errors import StartupFailed, quoted


class Flag(NamedTuple):
    setting: str
    kind: Any
    name: str  # With dashes, and without the leading two.
    metavar: str  # Empty for a switch, which takes no value.
    default: str  # As it would be typed; empty for a switch, and if there is none.
    group: str
    help: str
    also: tuple[str, ...] = ()  # Other names for it.
    is_secret: bool = False  # Then neither a message nor a repr shows its value.
    key: str = ""  # The config key that it sets for every model, as `section.key`.

    @property
    def keyword(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"ONNXSERVE_{self.keyword.upper()}"

    @property
    def repeats(self) -> bool:
        """Its variable is then a list with commas."""
        return get_origin(self.kind) is tuple


def flag_group(title: str) -> Callable[..., Any]:
    """Gives a maker of fields, which also takes Flag's `metavar` and its members with defaults."""

    def flag(default: Any, help: str, name: str = "", **more: Any) -> Any:
        metadata = {"group": title, "help": help, **more} | ({"name": name} if name else {})
        return dataclasses.field(default=default, repr="is_secret" not in more, metadata=metadata)

    return flag


def key_flag(group: Callable[..., Any], path: str) -> Any:
    """A flag with the type and the description of the config key that it sets."""
    *sections, name = path.split(".")
    key = keys_of(functools.reduce(getattr, sections, ModelConfig()))[name]
    default = f" (default: {key.default})" if isinstance(key.default, str) else ""
    return group(None, key.metadata["description"] + default, key=path, kind=key.type)


def flags_of(options: Any) -> Iterator[Flag]:
    """Unless told, a flag has its field's name, less `is_`, `has_` and the unit `_s`."""
    for setting, field in keys_of(options).items():
        kind = field.metadata.get("kind", field.type)
        annotated = kind if get_origin(kind) is Annotated else get_args(kind)[0]
        metavar = annotated.__metadata__[-1].metavar
        name = re.sub("^(is|has)_|_s$", "", setting).replace("_", "-")
        default = as_typed(field.default, metavar) if metavar else ""
        derived = Flag(setting, kind, name, metavar, default, "", "")
        yield derived._replace(**field.metadata)


def as_typed(value: Any, metavar: str) -> str:
    if value and metavar == "SIZE":
        power = max(each for each in range(4) if value % 1024**each == 0)
        return f"{value // 1024**power}{('', 'KiB', 'MiB', 'GiB')[power]}"
    return "" if value in (None, ()) else str(value).removesuffix(".0")


def read_flags(
    options: Any, given: Mapping[str, Sequence[Any] | None], fallbacks: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Arguments for the dataclass `options`. Raises StartupFailed.

    `given` has a list of the values of each flag, by its keyword. They win over the flag's
    variable, which wins over the text that `fallbacks` has for that variable.
    """
    # Workers import this module, and never call this function.
    from pydantic import BeforeValidator, ValidationError, create_model
    from pydantic_settings import BaseSettings, NoDecode

    flags = {flag.variable: flag for flag in flags_of(options)}
    typed = {key: given[flag.keyword] for key, flag in flags.items() if given.get(flag.keyword)}
    fields: dict[str, Any] = {}
    # Only the flags that are set, since each takes pydantic a millisecond to prepare.
    for variable in sorted(flags.keys() & {*typed, *os.environ, *fallbacks}):
        flag = flags[variable]
        kind = flag.kind if flag.repeats else list[flag.kind]  # type: ignore[name-defined]
        listed = BeforeValidator(functools.partial(_listed, flag, fallbacks.get(variable, "")))
        fields[variable] = Annotated[kind, listed, NoDecode], ""
    model: Any = create_model("Flags", __base__=BaseSettings, **fields)
    try:
        read = model(_case_sensitive=True, **typed)
    except ValidationError as errors:
        error = errors.errors()[0]
        flag, text = flags[str(error["loc"][0])], str(error["input"])
        origin = f"--{flag.name}" if flag.variable in typed else flag.variable
        found = "not usable" if flag.is_secret else quoted(text)
        if not text.strip():
            found = "empty" if flag.variable in typed else "a list with an empty item"
        raise StartupFailed(f"{origin} is {found}; expected {error['ctx']['error'].text}") from None
    values = [(flags[variable], each) for variable, each in read if each]
    return {flag.setting: each if flag.repeats else each[-1] for flag, each in values}


def _listed(flag: Flag, fallback: str, values: str | Sequence[Any]) -> Sequence[Any]:
    if isinstance(values, str):
        # An empty variable is how compose files leave one unset; but see guard_variables.py.
        text = values.strip() or fallback.strip()
        values = [] if not text else text.split(",") if flag.repeats else [text]
    return [each.strip() if flag.repeats and isinstance(each, str) else each for each in values]
