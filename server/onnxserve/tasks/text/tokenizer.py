"""A model's tokenizer as transformers builds it: `tokenizer.json`, under the settings beside it."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from onnxserve.config.text_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.tasks.text.files import TextFiles, Unsuitable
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


class Tokens(NamedTuple):
    ids: Sequence[int]
    type_ids: Sequence[int]


class ModelTokenizer:
    """Any number of threads may use it at once."""

    def __init__(self, files: TextFiles, takes_pairs: bool) -> None:
        """Blocks. Raises Unsuitable. It then encodes only pairs, or only single texts."""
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
            splits_special = bool(config.get("split_special_tokens"))
            self._encode_batch, self._vocabulary_size = _build(document, splits_special)
            special = self._encoding("").ids
            place = self._place_among(special, "a")
            self._head, self._tail, self._places = special[:place], special[place:], [place]
            if takes_pairs:
                special = self._encoding(("", "")).ids
                self._places = [self._place_among(special, each) for each in (("a", ""), ("", "a"))]
        except BaseException as error:  # Before 1.0, it is a bare Exception or Rust's panic.
            raise Unsuitable(f"its {TOKENIZER_FILE} cannot be read: {error}") from None
        self.special_count = len(special)
        # transformers 4 adds the token and transformers 5 does not, so either would be a guess.
        for key, added in (("add_bos_token", self._head), ("add_eos_token", self._tail)):
            if config.get(key) is True and self._adds_special and not added:
                raise Unsuitable(
                    f"its {TOKENIZER_CONFIG_FILE} sets {key}, but its {TOKENIZER_FILE} adds no "
                    "such token; make them agree"
                )

    def encode(self, given: str | tuple[str, str], cut: Cut | None, label: str) -> Tokens:
        """Blocks."""
        try:
            encoding = self._encoding(given)
        except BaseException as error:  # As in `__init__`.
            raise InvalidInput(f"{label} cannot be tokenised: {quoted(str(error))}") from None
        ids = encoding.ids
        tokens = Tokens(ids, encoding.type_ids if self._gives_type_ids else [0] * len(ids))
        if cut is None or len(ids) <= cut.max_length:
            return tokens
        lengths = [len(ids) - self.special_count]
        if not isinstance(given, str):
            first = len(self._encoding(given[0], is_bare=True))
            lengths = [first, lengths[0] - first]
        spans = kept_spans(self._places, lengths, len(ids), cut)
        return Tokens(_within(ids, spans), _within(tokens.type_ids, spans))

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
        # Before 1.0, `encode` holds the GIL, and only `encode_batch` lets go of it.
        return self._encode_batch([given], add_special_tokens=self._adds_special and not is_bare)[0]

    def _place_among(self, special: list[int], given: str | tuple[str, str]) -> int:
        """How many special tokens come before the text of `given`, which is one "a"."""
        bare, whole = self._encoding("a", is_bare=True).ids, self._encoding(given).ids
        for place in range(len(special) + 1):
            if whole == special[:place] + bare + special[place:]:
                return place
        raise ValueError("its template does not hold each text once")


def _build(
    document: dict[str, Any], splits_special: bool
) -> tuple[Callable[..., list[Encoding]], int]:
    """Its `encode_batch`, and the size of its vocabulary.

    transformers 5 needs a tokenizers before 1.0, whose Tokenizer encodes by itself. From 1.0 on it
    must be compiled first. This is the one step for which the two have no call in common.
    """
    tokenizer: Any = Tokenizer.from_str(json.dumps(document))
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
        encode = functools.partial(tokenizer.encode_batch, encode_special_tokens=splits_special)
    else:
        tokenizer.encode_special_tokens, encode = splits_special, tokenizer.encode_batch
    return encode, tokenizer.get_vocab_size()


def _within(ids: Sequence[int], spans: Sequence[Span]) -> list[int]:
    return [each for start, end in spans for each in ids[start:end]]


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
