"""A task's settings with their origins, as the banner and the metadata show them."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from onnxserve.tasks.files import Found


def described(task: str | None, found: Mapping[str, Found]) -> dict[str, Any]:
    values = {key: value for key, (value, _) in found.items()}
    return {"task": task, **values, "origins": {key: each[1] for key, each in found.items()}}


def summary(found: Mapping[str, Found]) -> str:
    """Neighbours that have one origin name it once, after the last of them."""
    told = [key for key in found if found[key][0] or key not in ("prefix", "truncate", "prompts")]
    return "; ".join(
        f"{', '.join(f'{key} {_shown(key, found[key][0])}' for key in keys)} ({origin})"
        for origin, keys in itertools.groupby(told, lambda key: found[key][1])
    )


def _shown(key: str, value: Any) -> str:
    if key == "labels":
        return str(len(value) or "numbered")
    if key == "scale" and 0 < value < 1:
        return f"1/{1 / value:g}"
    return json.dumps(list(value) if key == "prompts" else value, ensure_ascii=False)
