"""What goes before a text: the model's prefix, or the prompt that a request chooses."""

from dataclasses import dataclass
from typing import NamedTuple

from onnxserve.config.model_config import TextConfig
from onnxserve.config.task_files import PROMPTS_FILE
from onnxserve.core.errors import InvalidInput, quoted, quoted_list
from onnxserve.tasks.files import Found
from onnxserve.tasks.text.files import TextFiles, Unsaid

# The names that sentence-transformers, Cohere and Jina have for the two sides of a search.
_QUERY_NAMES = ("query", "search_query", "retrieval.query")
_DOCUMENT_NAMES = ("document", "passage", "corpus", "search_document", "retrieval.passage")


class PromptChoice(NamedTuple):
    member: str  # Of the request.
    name: str


@dataclass(frozen=True, slots=True)
class Prompts:
    named: dict[str, str]
    default: str
    are_pooled: bool  # False if the model leaves a prompt's tokens out of its pooling.

    def chosen(self, choice: PromptChoice | None) -> str:
        if choice is None:
            return self.default
        asked = f"{choice.member} is {quoted(choice.name)}"
        # sentence-transformers saves two empty prompts for any model, even one that needs a prefix.
        named = self.named if any(self.named.values()) or not self.default else {}
        prompt = named.get(choice.name) if choice.member == "prompt_name" else _for(named, choice)
        if prompt is None:
            raise InvalidInput(
                f"{asked}, and this model has no such prompt; it has {quoted_list(named)}. "
                f"Leave {choice.member} out, or name the prompts of its model card in its config, "
                'as E5 needs: text: {prompts: {query: "query: ", passage: "passage: "}}'
            )
        if prompt and not self.are_pooled:
            raise InvalidInput(
                f"{asked}, but this model leaves prompts out of its pooling, which is not supported"
            )
        return prompt


def _for(named: dict[str, str], choice: PromptChoice) -> str | None:
    side = next((each for each in (_QUERY_NAMES, _DOCUMENT_NAMES) if choice.name in each), ())
    if prompts := [named[name] for name in (choice.name, *side) if name in named]:
        return next(filter(None, prompts), "")
    # A model with a prompt for queries alone takes its documents bare.
    return "" if side is _DOCUMENT_NAMES and named.keys() & _QUERY_NAMES else None


def read_named_prompts(files: TextFiles, own: TextConfig, server: TextConfig) -> Found:
    listed = files.section(PROMPTS_FILE, "prompts")
    stated = {name: text for name, text in listed.items() if isinstance(text, str)}
    if own.prompts:
        return stated | dict(own.prompts), "config"
    if server.prompts and not any(stated.values()):
        return stated | dict(server.prompts), "--config"
    return stated, PROMPTS_FILE if stated else "default"


def read_default_prompt(files: TextFiles, named: dict[str, str]) -> Found:
    if (chosen := files.get(PROMPTS_FILE, "default_prompt_name")) is None:
        return "", "default"
    if (prompt := named.get(str(chosen))) is None:
        raise Unsaid(f"its {PROMPTS_FILE} lacks the default prompt that it names", 'prefix: ""')
    return prompt, PROMPTS_FILE
