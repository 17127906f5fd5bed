"""A request's optional members, in each provider's spelling. None of them is passed over."""

import json
from typing import Any

from onnxserve.codecs.json_values.parsing import expect, shown
from onnxserve.core.errors import InvalidInput, quoted_list
from onnxserve.tasks.text.options import TextOptions
from onnxserve.tasks.text.prompts import PromptChoice

# They say who asks, and cannot change the answer.
_BOOKKEEPING = ("user", "metadata", "request_id", "priority", "cache_salt")
# Cohere's words for `truncate`, and the end that each cuts.
_TRUNCATE_WORDS = {"none": None, "start": "left", "end": "right"}


class Members:
    """Hands out a request's members, so that those which nobody took can be refused."""

    def __init__(self, document: Any) -> None:
        given = expect(document, dict, "the request").items()
        self._left = {k: v for k, v in given if v is not None and k not in _BOOKKEEPING}

    def take(self, *spellings: str) -> tuple[str, Any]:
        """The spelling that was used, and its value or None."""
        found = [(key, self._left.pop(key)) for key in spellings if key in self._left]
        for key, value in found[1:]:
            if value != found[0][1]:
                raise InvalidInput(f"{found[0][0]} and {key} disagree; send only one")
        return found[0] if found else (spellings[0], None)

    def has(self, key: str) -> bool:
        return key in self._left

    def count(self, *spellings: str, least: int = 1) -> int | None:
        key, count = self.take(*spellings)
        if count is None or (type(count) is int and count >= least):
            return count
        raise InvalidInput(f"{key} is {shown(count)}; expected an integer, {least} or more")

    def share(self, key: str) -> float | None:
        share: float | None = self.take(key)[1]
        if share is None or (type(share) in (int, float) and 0 <= share <= 1):
            return share
        raise InvalidInput(f"{key} is {shown(share)}; expected a number from 0 to 1")

    def switch(self, *spellings: str) -> bool | None:
        key, switch = self.take(*spellings)
        if switch is None or type(switch) is bool:
            return switch
        raise InvalidInput(f"{key} is {shown(switch)}; expected true or false")

    def word(self, words: tuple[str, ...], *spellings: str) -> str | None:
        key, word = self.take(*spellings)
        if word is None or word == "":
            return None
        if type(word) is str and word.lower() in words:
            return word.lower()
        raise InvalidInput(f"{key} is {shown(word)}; expected one of {quoted_list(words)}")

    def refuse_rest(self, neutral: dict[str, tuple[object, ...]]) -> None:
        """But for members whose value asks for what happens anyway."""
        for key, values in neutral.items():
            if (value := self.take(key)[1]) is not None and value not in values:
                raise InvalidInput(f"{key} is not supported, except as {json.dumps(values[0])}")
        if self._left:
            raise InvalidInput(
                f"the request has {quoted_list(self._left)}, which this server does not support; "
                "leave out what is not meant to change the answer"
            )


def read_prompt(members: Members) -> PromptChoice | None:
    member, name = members.take("prompt_name", "input_type", "task")
    return None if name is None else PromptChoice(member, expect(name, str, member))


def read_options(members: Members) -> TextOptions:
    prompt = read_prompt(members)
    side = members.word(("left", "right"), "truncation_direction", "truncation_side")
    member, truncate = members.take("truncate", "truncation")
    if type(truncate) is str and truncate.lower() in _TRUNCATE_WORDS:
        end = _TRUNCATE_WORDS[truncate.lower()]
        if side and end and side != end:
            raise InvalidInput(f"{member} is {shown(truncate)}, but the side to cut is the {side}")
        truncate, side = bool(end), end
    elif truncate is not None and type(truncate) is not bool:
        raise InvalidInput(f"{member} is {shown(truncate)}; expected true or false")
    member, most = members.take("truncate_prompt_tokens", "max_length")
    if most is not None:
        if type(most) is not int or not (most > 0 or most == -1):
            raise InvalidInput(f"{member} is {shown(most)}; expected a number of tokens, or -1")
        if truncate is False:
            raise InvalidInput(f"{member} and truncate disagree; send only one")
        truncate = True
    return TextOptions(
        prompt,
        truncate,
        None if side is None else "left" if side == "left" else "right",
        None if most == -1 else most,
        member,
    )
