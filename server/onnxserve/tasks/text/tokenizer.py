"""A model's tokenizer as transformers builds it: `tokenizer.json`, under the settings beside it."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from onnxserve.config.task_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.tasks.files import Unsuitable
from onnxserve.tasks.text.files import TextFiles
from onnxserve.tasks.text.graph import TYPE_IDS
from onnxserve.tasks.text.truncation import Cut, Span, kept_spans

# Tokenizer classes, and model types, without their suffixes. Others ignore these settings.
_BERT_FAMILIES = (
    *("bert", "distilbert", "mpnet", "electra", "mobilebert", "convbert", "squeezebert", "ernie"),
    *("megatronbert", "funnel", "layoutlm", "dprquestionencoder", "dprcontextencoder", "dpr"),
)
_OTHER_LOWERING_FAMILIES = ("albert", "debertav2", "rembert", "xlnet", "fnet", "")
_GENERIC_FAMILIES = ("pretrained", "tokenizersbackend")
# A key of tokenizer_config.json, the normaliser's member that it sets, and its default.
_BERT_SETTINGS = (
    ("do_lower_case", "lowercase", True),
    ("strip_accents", "strip_accents", None),
    ("tokenize_chinese_chars", "handle_chinese_chars", True),
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_OPENAI_VOCABULARY_SIZE = 100_277
_SEND_TEXT = "send text. LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"


class Piece(NamedTuple):
    """A token of the text itself."""

    place: int  # Among all the tokens of its run.
    text: str
    start: int  # In characters.
    end: int
    continues_word: bool


class Tokens(NamedTuple):
    ids: Sequence[int]
    type_ids: Sequence[int]
    pieces: Sequence[Piece] = ()  # Only where they are asked for.


class ModelTokenizer:
    """Any number of threads may use it at once."""

    def __init__(self, files: TextFiles, takes_pairs: bool) -> None:
        """Blocks. Raises Unsuitable."""
        config = files.tokenizer_config()
        self.cuts_left = config.get("truncation_side") == "left"
        self.pads_left = config.get("padding_side") == "left"
        self._adds_special = bool(files.processing().get("add_special_tokens", True))
        self._gives_type_ids = TYPE_IDS in str(config.get("model_input_names", TYPE_IDS))
        document = files.read(TOKENIZER_FILE)
        try:
            _apply_config(document, config, files)
            self.pad_id = int((document.get("padding") or {}).get("pad_id", 0))
            # The file's own are whatever its model was last trained or called with.
            document |= {"padding": None, "truncation": None}
            self._tokenizer = Tokenizer.from_str(json.dumps(document))
            self._tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
            self._vocabulary_size = self._tokenizer.get_vocab_size()
            model = document["model"]
            self._marks_subwords = bool(model.get("continuing_subword_prefix"))
            unknown = model.get("unk_token")
            self._unknown_id = (
                self._tokenizer.token_to_id(unknown) if unknown else model.get("unk_id")
            )
            special = self._encoding("").ids
            place = self._place_among(special, "a")
            self._head, self._tail, self._pair_places = special[:place], special[place:], []
            if takes_pairs:
                special = self._encoding(("", "")).ids
                self._pair_places = [
                    self._place_among(special, it) for it in (("a", ""), ("", "a"))
                ]
                self._first_type_id = self._encoding(("a", "")).type_ids[self._pair_places[0]]
        except BaseException as error:  # It is a bare Exception, or Rust's panic.
            raise Unsuitable(f"its {TOKENIZER_FILE} cannot be read: {error}") from None
        self._last_first: tuple[str, list[int]] = "", []
        self.special_count = len(special)  # Of a pair, if it takes those.
        # transformers 4 adds the token and transformers 5 does not, so either would be a guess.
        for key, added in (("add_bos_token", self._head), ("add_eos_token", self._tail)):
            if config.get(key) is True and self._adds_special and not added:
                raise Unsuitable(
                    f"its {TOKENIZER_CONFIG_FILE} sets {key}, but its {TOKENIZER_FILE} adds no "
                    "such token; make them agree"
                )

    def encoding_of(
        self, given: str | tuple[str, str], label: str, is_bare: bool = False
    ) -> Encoding:
        """Blocks."""
        try:
            return self._encoding(given, is_bare)
        except BaseException as error:  # As in `__init__`.
            raise InvalidInput(f"{label} cannot be tokenised: {quoted(str(error))}") from None

    def encode(self, given: str | tuple[str, str], cut: Cut | None, label: str) -> Tokens:
        """Blocks."""
        encoding = self.encoding_of(given if isinstance(given, str) else ("", given[1]), label)
        ids, type_ids = encoding.ids, encoding.type_ids
        places, lengths = [len(self._head)], [len(ids) - len(self._head) - len(self._tail)]
        if not isinstance(given, str):
            first, places = self._first_ids(given[0], label), self._pair_places
            lengths = [len(first), len(ids) - self.special_count]
            at = places[0] + lengths[1] * (places[1] < places[0])
            ids[at:at], type_ids[at:at] = first, [self._first_type_id] * len(first)
        tokens = Tokens(ids, type_ids if self._gives_type_ids else [0] * len(ids))
        if cut is None or len(ids) <= cut.max_length:
            return tokens
        spans = kept_spans(places, lengths, len(ids), cut)
        return Tokens(_within(ids, spans), _within(tokens.type_ids, spans))

    def beginning(self, text: str, token_count: int, label: str) -> str:
        """Blocks. The part of the text that has its first so many tokens."""
        offsets = self.encoding_of(text, label, is_bare=True).offsets
        return text if len(offsets) <= token_count else text[: offsets[token_count - 1][1]]

    def windows(self, text: str, cut: Cut | None, stride: int | None, label: str) -> list[Tokens]:
        """Blocks. With their pieces. With a stride, what is cut goes into further windows."""
        encoding, head, tail = self.encoding_of(text, label), self._head, self._tail
        own = slice(len(head), len(encoding) - len(tail))
        ids, words, offsets = encoding.ids[own], encoding.tokens[own], encoding.offsets[own]
        room, starts = cut.max_length - len(head) - len(tail) if cut else len(ids), range(1)
        if stride is not None:
            starts = range(0, max(len(ids) - stride, 1), room - stride)
        elif cut and cut.side == "left":
            starts = range(first := max(len(ids) - room, 0), first + 1)
        windows = []
        for start in starts:
            places, whole = (
                range(len(ids))[start : start + room],
                [*head, *ids[start : start + room], *tail],
            )
            pieces = [
                self._piece(at - start + len(head), ids[at], words[at], offsets[at], text)
                for at in places
            ]
            windows.append(Tokens(whole, [0] * len(whole), pieces))
        return windows

    def joined(self, words: list[str]) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(words)) if decoder else " ".join(words)

    def _first_ids(self, text: str, label: str) -> list[int]:
        """A query is the first text of each of its pairs, and is tokenised for them once."""
        if (last := self._last_first)[0] != text:
            self._last_first = last = text, self.encoding_of(text, label, is_bare=True).ids
        return last[1]

    def _piece(self, index: int, token_id: int, word: str, span: Span, text: str) -> Piece:
        """Words are told apart as transformers' pipeline does it."""
        start, end = span
        if token_id == self._unknown_id:
            return Piece(index, text[start:end], start, end, False)
        if self._marks_subwords:
            return Piece(index, word, start, end, len(word) != end - start)
        return Piece(index, word, start, end, start > 0 and " " not in text[start - 1 : start + 1])

    def take_ids(self, ids: list[int], cut: Cut | None, label: str) -> Tokens:
        """Only the special tokens around them tell this tokenizer's ids from OpenAI's."""
        head, tail = self._head, self._tail
        # One low id is no mark: in OpenAI's vocabulary, 1 is a quotation mark.
        if not (head and tail) and max(head + tail, default=0) < _OPENAI_VOCABULARY_SIZE:
            raise InvalidInput(
                f"{label} is token ids, and this model's cannot be told from another "
                f"tokenizer's; {_SEND_TEXT}"
            )
        if ids[: len(head)] != head or ids[len(ids) - len(tail) :] != tail:
            raise InvalidInput(
                f"{label} is token ids without this model's special tokens, {head} before and "
                f"{tail} after, so they come from another tokenizer; {_SEND_TEXT}"
            )
        if not 0 <= min(ids) <= max(ids) < self._vocabulary_size:
            raise InvalidInput(
                f"{label} has a token outside this model's vocabulary of {self._vocabulary_size}; "
                f"{_SEND_TEXT}"
            )
        if cut and len(ids) > cut.max_length:
            lengths = [len(ids) - len(head) - len(tail)]
            ids = _within(ids, kept_spans([len(head)], lengths, len(ids), cut))
        return Tokens(ids, [0] * len(ids))

    def _encoding(self, given: str | tuple[str, str], is_bare: bool = False) -> Encoding:
        # `encode` holds the GIL, and only `encode_batch` lets go of it.
        adds_special = self._adds_special and not is_bare
        return self._tokenizer.encode_batch([given], add_special_tokens=adds_special)[0]

    def _place_among(self, special: list[int], given: str | tuple[str, str]) -> int:
        """How many special tokens come before the text of `given`, which is one "a"."""
        bare, whole = self._encoding("a", is_bare=True).ids, self._encoding(given).ids
        for place in range(len(special) + 1):
            if whole == special[:place] + bare + special[place:]:
                return place
        raise ValueError("its template does not hold each text once")


def _within(ids: Sequence[int], spans: Sequence[Span]) -> list[int]:
    return list(chain.from_iterable(ids[start:end] for start, end in spans))


def _apply_config(document: dict[str, Any], config: dict[str, Any], files: TextFiles) -> None:
    family = str(config.get("tokenizer_class") or files.model_type()).lower().replace("-", "")
    family = family.removesuffix("fast").removesuffix("tokenizer")
    lowers_case = files.get(files.encoder_file, "do_lower_case") is True
    bert = [step for step in _steps(document.get("normalizer")) if step["type"] == "BertNormalizer"]
    if bert and family in (*_BERT_FAMILIES, ""):
        for key, member, default in _BERT_SETTINGS:
            if key in config or (family and config):
                bert[0][member] = config.get(key, default)
    elif family in _BERT_FAMILIES + _OTHER_LOWERING_FAMILIES:
        lowers_case |= config.get("do_lower_case") is True
    if lowers_case:
        steps = _steps(document.get("normalizer"))
        if all(step["type"] != "Lowercase" for step in steps):
            steps = [{"type": "Lowercase"}, *steps]
            document["normalizer"] = {"type": "Sequence", "normalizers": steps}
    if type(adds_space := config.get("add_prefix_space")) is bool and (
        family not in _GENERIC_FAMILIES
    ):
        _set_prefix_space(document, adds_space)
    added = {token["id"]: token for token in document.get("added_tokens") or ()}
    for number, token in files.section(TOKENIZER_CONFIG_FILE, "added_tokens_decoder").items():
        flags = {flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS}
        added[int(number)] = {"id": int(number), "content": token["content"], **flags}
    document["added_tokens"] = [added[number] for number in sorted(added)]


def _set_prefix_space(document: dict[str, Any], adds_space: bool) -> None:
    step = document.get("pre_tokenizer") or {}
    if step.get("type") == "ByteLevel":
        step["add_prefix_space"] = adds_space
    for each in _steps(step):
        if each["type"] == "Metaspace":
            had_space = each.pop("add_prefix_space", True)
            scheme = each.get("prepend_scheme", "always" if had_space else "never")
            with_space = "always" if scheme == "never" else scheme
            each["prepend_scheme"] = with_space if adds_space else "never"


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Of a normaliser or pre-tokeniser, which may be a sequence of others."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    inner = component.get("normalizers") or component.get("pretokenizers") or ()
    return [step for each in inner for step in _steps(each)]
