"""Text Embeddings Inference's `/embed`, `/rerank`, `/predict`, `/tokenize` and `/info`."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import orjson

from onnxserve import __version__
from onnxserve.codecs.huggingface.codec import json_reply, ranking, vectors_reply
from onnxserve.codecs.members import Members, read_options, read_prompt
from onnxserve.codecs.texts import (
    MAX_TEXT_CHARACTERS,
    MAX_TEXTS,
    TextCodec,
    read_texts,
    read_texts_or_ids,
    read_texts_or_pairs,
)
from onnxserve.config.model_config import EMBEDDINGS, RERANK, TEXT_TASKS
from onnxserve.core.errors import InvalidInput, TooLarge
from onnxserve.core.value_types import innermost_type
from onnxserve.flow.codec import DecodedWork
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.choosing import require_task
from onnxserve.tasks.text.classification import TextClassification
from onnxserve.tasks.text.embeddings import Embedding
from onnxserve.tasks.text.tokenizing import Tokenizing

if TYPE_CHECKING:  # It needs an extra.
    from tokenizers import Encoding

_POOLING_NAMES = {"first": "cls", "last": "last_token"}


class EmbedCodec(TextCodec):
    def decode(self, request: Request, info: ModelInfo) -> DecodedWork:
        members: Members = request.message
        texts, labels = read_texts_or_ids(members.take("inputs")[1], "inputs")
        work = Embedding(info, texts, labels, read_options(members))
        dimensions = members.count("dimensions")
        normalize = members.switch("normalize") is not False  # Whatever the model's files say.
        members.refuse_rest({"encoding_format": ("float",)})
        return DecodedWork(work, lambda: vectors_reply(work.vectors(dimensions, normalize), True))


class RerankCodec(TextCodec):
    def decode(self, request: Request, info: ModelInfo) -> DecodedWork:
        decoded = ranking(request.message, request.message, info, is_teis=True)
        request.message.refuse_rest({})
        return decoded


class PredictCodec(TextCodec):
    def decode(self, request: Request, info: ModelInfo) -> DecodedWork:
        """A flat list is one text or one pair, and a batch is a list of such lists."""
        members: Members = request.message
        inputs = members.take("inputs")[1]
        is_one = type(inputs) is str or (type(inputs) is list and set(map(type, inputs)) == {str})
        if is_one and type(inputs) is list and len(inputs) > 2:
            raise InvalidInput(
                f"inputs is a list of {len(inputs)} texts, and a pair is two texts; "
                'give each text of a batch its own list, as in [["a"], ["b"], ["c"]]'
            )
        texts, labels = read_texts_or_pairs(inputs, "inputs", is_one)
        work = TextClassification(info, texts, labels, read_options(members))
        activation = "none" if members.switch("raw_scores") else work.model.probability_activation
        members.refuse_rest({})

        def encode() -> Reply:
            ranked = work.ranked(None, activation)
            return json_reply(ranked[0] if is_one else ranked)

        return DecodedWork(work, encode)


class TokenizeCodec(TextCodec):
    def decode(self, request: Request, info: ModelInfo) -> DecodedWork:
        members: Members = request.message
        texts, labels = read_texts(members.take("inputs")[1], "inputs")
        if (total := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:  # The reply is 60 times as long.
            raise TooLarge(f"inputs has {total} characters; the limit is {MAX_TEXT_CHARACTERS}")
        adds_special, prompt = members.switch("add_special_tokens"), read_prompt(members)
        members.refuse_rest({})
        work = Tokenizing(info, texts, labels, prompt, adds_special is not False, _tokens_text)
        return DecodedWork(work, lambda: Reply(b"[%b]" % b",".join(work.written)))


def _tokens_text(text: str, encoding: "Encoding") -> bytes:
    """Its offsets count bytes of UTF-8."""
    places, tokens = list(accumulate((len(each.encode()) for each in text), initial=0)), []
    columns = (encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets)
    for token_id, word, is_special, (start, stop) in zip(*columns, strict=True):
        token = {"id": token_id, "text": word, "special": True, "start": None, "stop": None}
        if not is_special:
            token |= {"text": text[start:stop], "special": False}
            token |= {"start": places[start], "stop": places[stop]}
        tokens.append(token)
    return orjson.dumps(tokens)


def info_body(info: ModelInfo) -> bytes:
    require_task(info, *TEXT_TASKS)
    own = info.task.described()
    labels = own.get("labels") or ["LABEL_0"] * (own["task"] == RERANK)
    kind: dict[str, Any] = {
        "reranker" if own["task"] == RERANK else "classifier": {
            "id2label": {str(index): label for index, label in enumerate(labels)},
            "label2id": {label: index for index, label in enumerate(labels)},
        }
    }
    if own["task"] == EMBEDDINGS:
        kind = {"embedding": {"pooling": _POOLING_NAMES.get(own["pooling"], own["pooling"])}}
    output = innermost_type(info.signature.outputs[own["output"]].type)
    return orjson.dumps(
        {
            "model_id": info.name,
            "model_sha": info.fingerprint,
            "model_dtype": str(output).partition("[")[0],
            "model_type": kind,
            "max_concurrent_requests": info.config.queue.max_requests,
            "max_input_length": own["max_length"],
            "max_batch_tokens": own["max_length"] * info.rows_per_run,
            "max_batch_requests": info.rows_per_run,
            "max_client_batch_size": MAX_TEXTS,
            "auto_truncate": own["truncate"],
            "tokenization_workers": 1,
            "version": __version__,
        }
    )
