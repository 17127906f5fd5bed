"""Checks one config document with pydantic, and lays several over each other."""

import dataclasses
import functools
from typing import Annotated, Any, cast

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from onnxserve.config.checks import ConfigError, Expected, known_keys, snake_case, wrong
from onnxserve.config.model_config import Folder, ModelConfig, SessionConfig, keys_of
from onnxserve.core.errors import quoted

# Checked values by key, with a dict for each section. A key that was left out is absent.
Layer = dict[str, Any]

_adapter = functools.cache(TypeAdapter[Any])


def is_section(key: dataclasses.Field[Any]) -> bool:
    return isinstance(key.type, type) and dataclasses.is_dataclass(key.type)


@functools.cache
def layer_type(section: Any = ModelConfig, short_for: str = "", only_shared: bool = False) -> Any:
    """What pydantic checks a file against: the section's keys, each of which may be left out."""
    keys: dict[str, Any] = {}
    for name, key in keys_of(section).items():
        kind: Any = key.type
        kind = layer_type(kind, key.metadata.get("short_for", "")) if is_section(key) else kind
        if key.metadata.get("is_shared", True) or not only_shared:
            keys[name] = Annotated[kind, Field(description=key.metadata["description"])]
    mapping: Any = TypedDict(section.__name__, keys, total=False)  # type: ignore[misc]

    def read(value: Any) -> Layer:
        is_short = short_for and not isinstance(value, dict)
        return {short_for: value} if is_short else known_keys(keys, value)

    written = short_for and keys[short_for] | mapping
    return Annotated[mapping, Expected("a mapping", read, written=written)]


def check(kind: Any, value: Any, key: str = "", folder: Folder | None = None) -> Any:
    """The value as this type of ours reads it. Raises ConfigError."""
    try:
        return _adapter(kind).validate_python(value, context=folder)
    except ValidationError as errors:
        error = errors.errors()[0]
    refusal, key = error["ctx"]["error"], key + _as_written(value, error["loc"], error["input"])
    if refusal.key is None:
        raise wrong(key.removeprefix("."), error["input"], refusal.text)
    raise ConfigError(refusal.text.format(quoted(f"{key}.{refusal.key}".removeprefix("."))))


def _as_written(value: Any, location: tuple[int | str, ...], found: Any) -> str:
    """The way to `found` in the file's own spelling, less the steps that a short form skips."""
    path = ""
    for step in location:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and value is not found:
            alike = [key for key in value if step in (key, str(key), snake_case(str(key)))]
            if alike or step == location[-1]:
                written = step if step in alike or not alike else alike[0]
                path, value = f"{path}.{written}", value.get(written)
    return path


def model_layer(document: Any, folder: Folder) -> Layer:
    for key in document if isinstance(document, dict) else ():
        if snake_case(str(key)) in keys_of(SessionConfig):
            raise ConfigError(f"the key '{key}' belongs under 'session'")
    return dict(check(layer_type(), {} if document is None else document, folder=folder))


def defaults_layer(document: Any, folder: Folder) -> Layer:
    """Server-wide settings: those that do not depend on one model's inputs and outputs."""
    layer = check(layer_type(only_shared=True), {} if document is None else document, "", folder)
    return {"default_text" if key == "text" else key: value for key, value in layer.items()}


def model_config(*layers: Layer) -> ModelConfig:
    """Later layers win, key by key."""
    merged = {key: value for layer in layers for key, value in layer.items()}
    for section in filter(is_section, dataclasses.fields(ModelConfig)):
        parts = [layer.get(section.name, {}) for layer in layers]
        given = {key: value for part in parts for key, value in part.items()}
        if "config_entries" in given:
            entries = [part.get("config_entries", {}) for part in parts]
            given["config_entries"] = {key: each[key] for each in entries for key in each}
        merged[section.name] = cast(type, section.type)(**given)
    config = ModelConfig(**merged)
    if config.pool.runs_on_cpu and not (config.pool.concurrency or config.is_on_gpu):
        pool = dataclasses.replace(config.pool, concurrency=config.pool.runs_on_cpu)
        return dataclasses.replace(config, pool=pool)
    return config
