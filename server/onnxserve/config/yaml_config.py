"""Parses a config file's YAML."""

import difflib
import re
from typing import Any

from onnxserve.config.checks import ConfigError, snake_case
from onnxserve.config.model_config import ModelConfig, SessionConfig, keys_of
from onnxserve.config.pipelines import TYPE_START

# YAML's aliases let a short file stand for an enormous value.
_MAX_VALUES = 2_000_000
_YAML_TAG = "tag:yaml.org,2002:"
_KEYS_OF_NAMES = ("labels", "features")


def has_foreign_keys(content: str) -> bool:
    """It goes by the text, since another program's YAML may have tags that cannot be read here."""
    keys = re.findall(r"""^\{?\s?["']?([\w-]+)["']? *:""", content, re.MULTILINE)
    known = [*keys_of(ModelConfig), *keys_of(SessionConfig)]  # The latter are often misplaced.
    if not re.search(TYPE_START, content):  # Many programs have these keys, with other values.
        known = [key for key in known if key not in ("inputs", "outputs", "ensemble")]
    ours = sum(bool(difflib.get_close_matches(snake_case(key), known, 1, 0.8)) for key in keys)
    return 2 * ours < len(keys)


def _keep_names_as_written(root: Any) -> None:
    """The labels `007`, `1.10` and `true` are text, though YAML would make values of them."""
    pairs = root.value if root.id == "mapping" else []
    nodes = [
        value for key, value in pairs if key.id == "scalar" and key.value.lower() in _KEYS_OF_NAMES
    ]
    nodes += [value for node in nodes if node.id == "mapping" for _, value in node.value]
    nodes += [item for node in dict.fromkeys(nodes) if node.id == "sequence" for item in node.value]
    for node in nodes:
        is_value = node.tag in (f"{_YAML_TAG}{kind}" for kind in ("int", "float", "bool"))
        if is_value and not re.fullmatch("0|-?[1-9][0-9]*", str(node.value)):
            node.tag = f"{_YAML_TAG}str"


def parse_yaml(content: str) -> Any:
    """As YAML 1.2, where `no` and `12:30` are text, and a repeated key is an error."""
    # Most servers have no config file, and need not spend the time to import this.
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    yaml = YAML(typ="safe", pure=True)
    yaml.constructor.add_constructor(f"{_YAML_TAG}timestamp", lambda _, node: node.value)
    try:
        if (root := yaml.compose(content)) is None:
            return None
        _keep_names_as_written(root)
        document = yaml.constructor.construct_document(root)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise ConfigError(f"{where}{getattr(error, 'problem', None) or 'not valid YAML'}") from None
    except (RecursionError, ValueError, TypeError, AssertionError):
        raise ConfigError("not valid YAML, or nested too deeply") from None
    waiting, count = [document], 0
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list):
            count += len(item)
            if count > _MAX_VALUES:
                raise ConfigError(f"it stands for more than {_MAX_VALUES} values")
            if isinstance(item, dict) and any(isinstance(key, tuple) for key in item):
                raise ConfigError("a key is a list; put it in quotes if it is a name")
            waiting += item.values() if isinstance(item, dict) else item
    return document
