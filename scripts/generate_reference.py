"""Writes docs/reference.md and docs/config.schema.json from the code.

With --check, it only says whether they are current. It fails on a config key that no other page
explains.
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

from onnxserve.cli.files.job import TableOptions
from onnxserve.cli.files.task_parameters import TaskOptions
from onnxserve.cli.predict import ServerOptions
from onnxserve.cli.release import ReleaseOptions
from onnxserve.config.flags import Flag, as_typed, flags_of
from onnxserve.config.layers import is_section, layer_type
from onnxserve.config.model_config import ModelConfig, keys_of
from onnxserve.config.settings import Settings

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "reference.md"
SCHEMA = DOCS / "config.schema.json"
_TOPICS = {page.name: page.read_text() for page in sorted(DOCS.glob("*.md")) if page != PAGE}
_PAGES_OF_SECTIONS = {"batching": "batching.md", "text": "text.md", "image": "pictures.md"}
_SHORT_DEFAULTS = {"versions": "latest", "execution_providers": "cpu"}
_NULL = {"type": "null"}
_INTRODUCTION = """\
# Reference

Every flag and config key; `make generate` writes this page from the code. Each flag also takes
underscores, and has a variable: `--http-port` is `ONNXSERVE_HTTP_PORT`. `inspect` and `check` take
the flags of `serve`.
"""


def row(name: str, default: str, description: str, page: str | None) -> str:
    meaning, _, in_words = description.replace("*", r"\*").partition(" (default: ")
    link = f"[{page[:-3]}]({page})" if page else ""
    return f"| {name} | {f'`{default}`' if default else in_words[:-1]} | {meaning} | {link} |"


def flag_rows(flags: Iterable[Flag], pages: list[str]) -> Iterator[str]:
    yield "| Flag | Default | Meaning | More |\n|---|---|---|---|"
    for flag in flags:
        # The page that has a row for it, else the one that speaks of it most.
        mentions = {
            page: (f"| `--{flag.name}` |" in _TOPICS[page], len(found))
            for page in pages
            if (found := re.findall(rf"--{flag.name}(?![\w-])", _TOPICS[page]))
        }
        page = max(mentions, key=mentions.__getitem__, default=None)
        names = [f"{flag.name} {flag.metavar}".strip(), *flag.also]
        description = flag.help + ("; may be repeated" if flag.repeats else "")
        yield row(", ".join(f"`--{name}`" for name in names), flag.default, description, page)


def default_of(key: dataclasses.Field) -> Any:
    """As it would be written; None if there is none to write."""
    if key.name.endswith("_bytes") and key.default:
        return as_typed(key.default, "SIZE")
    is_plain = isinstance(key.default, int | float | str) and key.default != ""
    return key.default if is_plain else _SHORT_DEFAULTS.get(key.name)


def key_rows() -> Iterator[str]:
    yield "| Key | Default | Meaning | More |\n|---|---|---|---|"
    for name, outer in keys_of(ModelConfig).items():
        page = _PAGES_OF_SECTIONS.get(name, "configuration.md")
        for key in keys_of(outer.type).values() if is_section(outer) else [outer]:
            path = name if key is outer else f"{name}.{key.name}"
            if not re.search(rf"^\|[^|]*`({name}\.)?{key.name}`", _TOPICS[page], re.M):
                sys.exit(f"{page} has no row for {path}")
            default = "" if default_of(key) is None else str(default_of(key))
            default = default.lower() if isinstance(key.default, bool) else default
            yield row(f"`{path}`", default, key.metadata["description"], page)


def page_text() -> str:
    parts = [_INTRODUCTION, "## `onnxserve serve [SOURCE ...]`\n"]
    serve_pages = [name for name in _TOPICS if not name.startswith(("command-line", "from-"))]
    for title, flags in itertools.groupby(flags_of(Settings), lambda flag: flag.group):
        parts += [f"### {title[0].upper()}{title[1:]}\n", *flag_rows(flags, serve_pages), ""]
    own = [*flags_of(ServerOptions), *flags_of(TaskOptions), *flags_of(TableOptions)]
    parts += ["## `onnxserve predict`\n", "After `URL MODEL FILE`, and `--output FILE` if any.\n"]
    parts += [*flag_rows(own, ["command-line.md"]), "", "## `onnxserve release`\n"]
    parts += ["After `URL MODEL`, and any of [the changes](releases.md#from-the-command-line).\n"]
    parts += [*flag_rows(flags_of(ReleaseOptions), ["releases.md"]), ""]
    parts += ["## Config keys\n", *key_rows(), ""]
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
