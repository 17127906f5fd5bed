"""Reads the JSON files that exporters leave beside a model."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from onnxserve.config.task_files import ARCHITECTURE_FILE

# A value, and where it came from: "config", "--config", a file's name, "the graph" or "default".
Found: TypeAlias = tuple[Any, str]


class Unsuitable(Exception):
    """The message follows "the model cannot take text:", or "pictures:"."""


class TaskFiles:
    """Any of its methods may raise Unsuitable."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str, kind: type = dict) -> Any:
        """Empty if it is not there."""
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return kind()
        except (ValueError, RecursionError) as error:
            raise Unsuitable(f"its {name} is not valid JSON: {error}") from None
        if not isinstance(content, kind):
            raise Unsuitable(f"its {name} does not have the usual form")
        return content

    def get(self, name: str, key: str) -> Any:
        return self.read(name).get(key)

    def section(self, name: str, *keys: str) -> dict[str, Any]:
        content: dict[str, Any] = self.read(name)
        for key in keys:
            content = content.get(key) or {}
            if not isinstance(content, dict):
                raise Unsuitable(f"{key} in its {name} does not have the usual form")
        return content

    def model_type(self) -> str:
        return str(self.get(ARCHITECTURE_FILE, "model_type") or "")

    def is_architecture(self, ending: str) -> bool:
        """Whether it was saved from such a class of transformers, as "ForObjectDetection"."""
        return ending in str(self.get(ARCHITECTURE_FILE, "architectures"))
