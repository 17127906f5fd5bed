"""Reads the files that transformers and sentence-transformers keep beside a model."""

from pathlib import Path
from typing import Any

from onnxserve.config.task_files import (
    CHAT_TEMPLATE_FILES,
    ENCODER_FILES,
    MODULES_FILE,
    POOLING_FILE,
    TOKENIZER_CONFIG_FILE,
)
from onnxserve.core.errors import quoted
from onnxserve.tasks.files import TaskFiles, Unsuitable

# What sentence-transformers passes anyway, or what only matters among several texts.
_NEUTRAL_PROCESSING: dict[str, tuple[object, ...]] = {
    "padding": (True, False, "longest", "do_not_pad"),
    "truncation": (True, "longest_first"),
    "return_tensors": ("pt", "np"),
}
_MODULE_FOLDERS = {"Transformer": Path(), "Pooling": Path(POOLING_FILE).parent}


class Unsaid(Unsuitable):
    """Something would have to be guessed. The message ends with a line of config that says it."""

    def __init__(self, what: str, settings: str) -> None:
        super().__init__(
            f"{what}. Put this line, with the values from its model card, in its config.yaml or "
            f"the --config file: text: {{{settings}}}"
        )


class TextFiles(TaskFiles):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.encoder_file = next(filter(self.has, ENCODER_FILES), ENCODER_FILES[0])

    def module_kinds(self) -> list[str]:
        """A class from outside sentence-transformers keeps its whole name: it may do anything."""
        modules = self.read(MODULES_FILE, list)
        names = [str(each.get("type")) for each in modules if isinstance(each, dict)]
        return [
            name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
            for name in names
        ]

    def module_folders(self, kind: str) -> list[str]:
        modules = (each for each in self.read(MODULES_FILE, list) if isinstance(each, dict))
        listed = zip(modules, self.module_kinds(), strict=True)
        return [str(module.get("path")) for module, own in listed if own == kind]

    def is_in_place(self, kind: str) -> bool:
        """Whether such a module has its files where they are looked for, as far as is said."""
        modules = (each for each in self.read(MODULES_FILE, list) if isinstance(each, dict))
        return all(
            Path(str(module["path"])) == _MODULE_FOLDERS[kind]
            for module, listed in zip(modules, self.module_kinds(), strict=True)
            if listed == kind and "path" in module
        )

    def tokenizer_arguments(self) -> dict[str, Any]:
        """Those that sentence-transformers lays over the tokenizer's config."""
        old, new = (
            self.section(self.encoder_file, key) for key in ("tokenizer_args", "processor_kwargs")
        )
        return old or new

    def tokenizer_config(self) -> dict[str, Any]:
        return self.section(TOKENIZER_CONFIG_FILE) | self.tokenizer_arguments()

    def processing(self) -> dict[str, Any]:
        """The arguments of each call of the tokenizer, all of which are known to be followed."""
        name = self.encoder_file
        text, common = (self.section(name, "processing_kwargs", key) for key in ("text", "common"))
        arguments = text | common
        for key, value in arguments.items():
            is_followed = key in ("max_length", "add_special_tokens")
            if not is_followed and value not in _NEUTRAL_PROCESSING.get(key, ()):
                raise Unsuitable(
                    f"its {name} sets {quoted(key)} in processing_kwargs, which is not supported"
                )
        return arguments

    def chat_template_file(self) -> str | None:
        if self.get(TOKENIZER_CONFIG_FILE, "chat_template"):
            return TOKENIZER_CONFIG_FILE
        return next(filter(self.has, CHAT_TEMPLATE_FILES), None)
