"""Which steps make one vector of the tokens' vectors: pooling, Dense layers and normalising."""

from typing import Any

from onnxserve.config.model_config import (
    TextConfig,
)
from onnxserve.config.task_files import (
    ARCHITECTURE_FILE,
    DENSE_FOLDERS,
    DENSE_WEIGHTS_FILE,
    MODULES_FILE,
    POOLING_FILE,
)
from onnxserve.core.errors import quoted, quoted_list
from onnxserve.tasks.files import Found, Unsuitable
from onnxserve.tasks.text.files import TextFiles, Unsaid

_POOLING_KEYS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "first",
    "pooling_mode_lasttoken": "last",
    "pooling_mode_max_tokens": "max",
}
_POOLING_WORDS = {"mean": "mean", "cls": "first", "lasttoken": "last", "max": "max"}
_MODULE_ORDER = ("Transformer", "Pooling", "Dense", "Normalize")


def read_pooling(
    files: TextFiles, own: TextConfig, server: TextConfig, rank: int, max_length: int
) -> Found:
    if own.pooling:
        return own.pooling, "config"
    if rank == 2:
        return "none", "the graph"
    if files.has(POOLING_FILE) and files.is_in_place("Pooling"):
        return _stated_pooling(files.read(POOLING_FILE)), POOLING_FILE
    if server.pooling not in (None, "none"):
        return server.pooling, "--config"
    if files.has(POOLING_FILE):
        raise Unsaid(f"its {MODULES_FILE} does not use its {POOLING_FILE}", "pooling: mean")
    normalizes = not files.has(MODULES_FILE) or "Normalize" in files.module_kinds()
    raise Unsaid(
        f"it has no {POOLING_FILE} to say whether its pooling is mean, first, last or max",
        f"pooling: mean, normalize: {str(normalizes).lower()}, max_length: {max_length}",
    )


def _stated_pooling(content: dict[str, Any]) -> str:
    if words := content.get("pooling_mode"):
        modes = [_POOLING_WORDS.get(str(w)) for w in (words if type(words) is list else [words])]
    else:
        asked = [key for key, is_on in content.items() if key.startswith("pooling_mode_") and is_on]
        modes = [_POOLING_KEYS.get(key) for key in asked]
    if len(modes) != 1 or modes[0] is None:
        raise Unsuitable(
            f"its {POOLING_FILE} asks for a pooling that is not supported; set text.pooling"
        )
    return modes[0]


def dense_folders(files: TextFiles) -> list[str]:
    """Those that the graph lacks, since its output is not yet pooled."""
    kinds, folders = files.module_kinds(), files.module_folders("Dense")
    if extra := set(kinds) - set(_MODULE_ORDER):
        problem = f"lists {quoted_list(sorted(extra))}, which the graph does not hold"
    elif kinds != sorted(kinds, key=_MODULE_ORDER.index):
        problem = "lists its modules in an unusual order"
    elif absent := [each for each in folders if not files.has(f"{each}/{DENSE_WEIGHTS_FILE}")]:
        problem = f"lists 'Dense', and it has no {quoted(f'{absent[0]}/{DENSE_WEIGHTS_FILE}')}"
    elif not all(
        each in DENSE_FOLDERS and files.read(f"{each}/{ARCHITECTURE_FILE}") for each in folders
    ):
        problem = f"lists 'Dense', whose folder has no {ARCHITECTURE_FILE}"
    else:
        return folders
    raise Unsuitable(
        f"its {MODULES_FILE} {problem}; export it with a 'sentence_embedding' output, or set "
        "text.pooling to do without"
    )


def read_normalize(files: TextFiles, pooling_origin: str) -> Found:
    if files.has(MODULES_FILE):
        return "Normalize" in files.module_kinds(), MODULES_FILE
    if pooling_origin == POOLING_FILE:
        raise Unsaid(f"it has no {MODULES_FILE} to say what follows its pooling", "normalize: true")
    # A graph that pools has given the model's vector. A config that does is a recipe of its own.
    return (False, "the graph") if pooling_origin == "the graph" else (True, "default")
