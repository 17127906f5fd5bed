"""What the dialects for text have in common: their texts, limits and choice of a model."""

from collections.abc import Sequence
from typing import Any

from onnxserve.codecs.json_values.number_lists import unpacked
from onnxserve.codecs.json_values.parsing import expect, parse_json, shown
from onnxserve.codecs.members import Members
from onnxserve.core.errors import InvalidInput, TooLarge, quoted
from onnxserve.flow.codec import Codec
from onnxserve.flow.request import Request
from onnxserve.tasks.text.work import Text, character_count

MAX_TEXTS = 2048
MAX_TEXT_CHARACTERS = 200_000
MAX_REQUEST_CHARACTERS = 4_000_000


class TextCodec(Codec):
    """Its message is the request's members, less `model`."""

    dialect = "text"

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        if is_hasty:  # Nothing is split off, so it would only be parsed twice.
            return
        content_type = request.headers.get(b"content-type", b"")
        request.message = members = Members(parse_json(request.body, content_type, self.max_values))
        # `[ORG/]NAME[:VERSION]`, so that a model's name on the hub works too.
        if (given := members.take("model")[1]) is not None:
            name, _, version = expect(given, str, "model").rpartition("/")[2].partition(":")
            if name and request.model_name not in ("", name):
                raise InvalidInput(f"the body names the model {quoted(name)}, and the path another")
            request.model_name = request.model_name or name
            request.model_version = request.model_version or version


def labels_of(key: str, count: int) -> list[str]:
    """How messages name the members of a list."""
    if count > MAX_TEXTS:
        raise TooLarge(f"{key} has {count} members; the limit is {MAX_TEXTS}")
    return [f"{key}[{index}]" for index in range(count)]


def one_or_several(
    given: Any, key: str, expected: str, is_one: bool
) -> tuple[list[Any], list[str]]:
    """With their labels."""
    if is_one:
        return [given], [key]
    if type(given := unpacked(given)) is list and given:
        return given, labels_of(key, len(given))
    found = "missing" if given is None else "empty" if given == [] else shown(given)
    raise InvalidInput(f"{key} is {found}; expected {expected}")


def read_texts(given: Any, key: str) -> tuple[list[str], list[str]]:
    texts, labels = one_or_several(given, key, "text, or a list of texts", type(given) is str)
    texts = [expect(text, str, label) for text, label in zip(texts, labels, strict=True)]
    check_sizes(texts, labels)
    return texts, labels


def read_texts_or_ids(given: Any, key: str) -> tuple[list[Text], list[str]]:
    given = unpacked(given)
    is_one = type(given) is str or (type(given) is list and bool(given) and type(given[0]) is int)
    texts, labels = one_or_several(given, key, "text, or a list of texts or of token lists", is_one)
    for text, label in zip(texts, labels, strict=True):
        if type(text) is not str and not (type(text) is list and set(map(type, text)) <= {int}):
            raise InvalidInput(f"{label} is {shown(text)}; expected text, or a list of token ids")
        if not text:
            raise InvalidInput(f"{label} is empty")
    check_sizes(texts, labels)
    return texts, labels


def read_texts_or_pairs(given: Any, key: str, is_one: bool) -> tuple[list[Text], list[str]]:
    items, labels = one_or_several(given, key, "text, or a list of texts or of pairs", is_one)
    texts = [_text_or_pair(item, label) for item, label in zip(items, labels, strict=True)]
    check_sizes(texts, labels)
    return texts, labels


def read_pairs_with_query(query: Any, documents: Any, key: str) -> tuple[list[Text], list[str]]:
    if not expect(query, str, "query"):
        raise InvalidInput("query is empty")
    labels = labels_of(key, len(documents := expect(documents, list, key)))
    texts = [
        expect(each.get("text") if type(each) is dict else each, str, label)
        for each, label in zip(documents, labels, strict=True)
    ]
    check_sizes([query], ["query"])
    check_sizes(texts, labels, len(query) * len(texts))
    return [(query, text) for text in texts], [f"the query with {label}" for label in labels]


def check_sizes(texts: Sequence[Text], labels: Sequence[str], other_characters: int = 0) -> None:
    counts = list(map(character_count, texts))
    for count, label in zip(counts, labels, strict=True):
        if count > MAX_TEXT_CHARACTERS:
            raise TooLarge(f"{label} has {count} characters; the limit is {MAX_TEXT_CHARACTERS}")
    if (total := other_characters + sum(counts)) > MAX_REQUEST_CHARACTERS:
        raise TooLarge(
            f"the request has {total} characters to tokenise; the limit is {MAX_REQUEST_CHARACTERS}"
        )


def _text_or_pair(item: Any, label: str) -> Text:
    parts = [item]
    if type(item) is dict and item.keys() in ({"text"}, {"text", "text_pair"}):
        parts = [item["text"], *[item.get("text_pair")] * (item.get("text_pair") is not None)]
    elif type(item) is list:
        parts = item
    if len(parts) not in (1, 2) or set(map(type, parts)) != {str}:
        raise InvalidInput(
            f"{label} is {shown(item)}; expected text, a list of two texts, "
            'or {"text": ..., "text_pair": ...}'
        )
    return (parts[0], parts[1]) if parts[1:] else str(parts[0])
