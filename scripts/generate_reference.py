"""Writes docs/reference.md and docs/config.schema.json from the code.

With --check, it only says whether they are current.
"""

import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from onnxserve.cli.bench import BenchOptions
from onnxserve.cli.files.job import TableOptions
from onnxserve.cli.files.task_parameters import TaskOptions
from onnxserve.cli.predict import FileOptions, ServerOptions
from onnxserve.cli.release import ReleaseOptions
from onnxserve.config.flags import Flag, as_typed, flags_of
from onnxserve.config.layers import is_section, layer_type
from onnxserve.config.model_config import ModelConfig, keys_of
from onnxserve.config.settings import Settings

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "reference.md"
SCHEMA = DOCS / "config.schema.json"
_SHORT_DEFAULTS = {"versions": "latest", "execution_providers": "cpu"}
_NULL = {"type": "null"}
_COMMANDS = {
    "predict": (
        "These follow `URL MODEL FILE --output FILE`, as in [Scoring files](scoring.md).",
        *(ServerOptions, FileOptions, TaskOptions, TableOptions),
    ),
    "bench": (
        "These follow `MODEL --requests FILE`, as in [the guide](sizing.md). `--help` lists those "
        "that it shares with `serve` and `predict`.",
        BenchOptions,
    ),
    "release": (
        "These follow `URL MODEL` and [the changes](releases.md#step-by-step): `--traffic`, "
        "`--label`, `--shadow` or `--rollback [VERSION]`. The value `none` removes a setting, and "
        "`--json` prints the status as JSON.",
        ReleaseOptions,
    ),
}
_SETTINGS = (
    "These go into a model's [`config.yaml`](models.md#settings). A dot stands for nesting, as in "
    "`queue: {max_requests: 64}`."
)
_INTRODUCTION = """\
# Flags and settings

```sh
onnxserve serve ./models --http-port 9000 --max-request-bytes 8MiB
ONNXSERVE_HTTP_PORT=9000 onnxserve serve ./models
```

You may write underscores for hyphens. Each flag has an environment variable, and the flag wins if
both are set. A flag with `...` may be repeated, and its variable is then a list with commas.
`inspect` and `check` take the flags of `serve`. The CPU budget is a worker's share of the cores.
"""


def row(name: str, default: str, description: str) -> str:
    meaning, _, in_words = description.replace("*", r"\*").partition(" (default: ")
    return f"| {name} | {f'`{default}`' if default else in_words[:-1]} | {meaning} |"


def flag_rows(flags: Iterable[Flag]) -> Iterator[str]:
    yield "| Flag | Default | Meaning |\n|---|---|---|"
    for flag in flags:
        typed = f"{flag.name} {flag.metavar}{'...' if flag.repeats else ''}".strip()
        names = ", ".join(f"`--{name}`" for name in (typed, *flag.also))
        yield row(names, flag.default, flag.help)


def default_of(key: dataclasses.Field) -> Any:
    """As it would be written; None if there is none to write."""
    if key.name.endswith("_bytes") and key.default:
        return as_typed(key.default, "SIZE")
    is_plain = isinstance(key.default, int | float | str) and key.default != ""
    return key.default if is_plain else _SHORT_DEFAULTS.get(key.name)


def key_rows() -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, outer in keys_of(ModelConfig).items():
        for key in keys_of(outer.type).values() if is_section(outer) else [outer]:
            path = name if key is outer else f"{name}.{key.name}"
            default = "" if default_of(key) is None else str(default_of(key))
            default = default.lower() if isinstance(key.default, bool) else default
            yield row(f"`{path}`", default, key.metadata["description"])


def page_text() -> str:
    parts = [_INTRODUCTION, "## `onnxserve serve [SOURCE ...]`\n"]
    for title, flags in itertools.groupby(flags_of(Settings), lambda flag: flag.group):
        parts += [f"### {title[0].upper()}{title[1:]}\n", *flag_rows(flags), ""]
    for command, (introduction, *options) in _COMMANDS.items():
        flags = [flag for each in options for flag in flags_of(each)]
        parts += [f"## `onnxserve {command}`\n", f"{introduction}\n", *flag_rows(flags), ""]
    parts += ["## Model settings\n", f"{_SETTINGS}\n", *key_rows(), ""]
    return "\n".join(parts)


class _ForEditors(GenerateJsonSchema):
    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        """A section, as `known_keys` reads it: no other keys, also in camelCase, or left empty."""
        sections = [each.type for each in keys_of(ModelConfig).values() if is_section(each)]
        section = {each.__name__: each for each in (ModelConfig, *sections)}[schema["cls"].__name__]
        properties = {}
        for name, written in super().typed_dict_schema(schema)["properties"].items():
            properties[name] = {"description": written.pop("description")}
            if (default := default_of(keys_of(section)[name])) is not None:
                properties[name]["default"] = default
            forms = [each for each in written.get("anyOf", [written]) if each != _NULL]
            properties[name]["anyOf"] = [*forms, _NULL]
        # As patterns, so that editors take camelCase without offering each key twice.
        camel_case = {
            "^" + re.sub("_(.)", lambda match: match[1].upper(), name) + "$": written
            for name, written in properties.items()
            if "_" in name
        }
        closed = {"type": "object", "additionalProperties": False, "properties": properties}
        return closed | ({"patternProperties": camel_case} if camel_case else {})

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    schema = TypeAdapter(layer_type()).json_schema(schema_generator=_ForEditors)
    # A file with nothing but comments is null.
    head = {"$schema": _ForEditors.schema_dialect, "title": "onnxserve model config"}
    return json.dumps(head | schema | {"type": ["object", "null"]}, indent=2) + "\n"


if __name__ == "__main__":
    for path, text in ((PAGE, page_text()), (SCHEMA, schema_text())):
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"docs/{path.name} is out of date; run `make generate`")
