"""`/v1/embeddings`, `/v1/rerank` and `/v2/rerank` as work for the text tasks."""

import base64
import uuid
from dataclasses import replace
from typing import Any

import orjson

from onnxserve.codecs.json_values.writing import rows_text
from onnxserve.codecs.members import Members, read_options
from onnxserve.codecs.texts import TextCodec, read_pairs_with_query, read_texts_or_ids
from onnxserve.core import tensors
from onnxserve.flow.codec import DecodedWork
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.tasks.text.embeddings import Embedding
from onnxserve.tasks.text.reranking import Reranking

# Members of other providers, and the values with which they ask for nothing new.
_NEUTRAL_FOR_EMBEDDINGS: dict[str, tuple[object, ...]] = {
    "output_dtype": ("float",),
    "embed_dtype": ("float32",),
    "embedding_types": (["float"],),
    "endianness": ("little", "native"),
    "modality": ("text",),
    "add_special_tokens": (True,),
    "late_chunking": (False,),
    "return_multivector": (False,),
}
_NEUTRAL_FOR_RERANK: dict[str, tuple[object, ...]] = {
    "rank_fields": (["text"], []),
    "return_embeddings": (False,),
}


class EmbeddingsCodec(TextCodec):
    def decode(self, request: Request, info: ModelInfo) -> DecodedWork:
        members: Members = request.message
        texts, labels = read_texts_or_ids(members.take("input")[1], "input")
        spellings = ("encoding_format", "embedding_type", "encoding_type")
        is_base64 = members.word(("float", "base64"), *spellings) == "base64"
        options, dimensions = read_options(members), members.count("dimensions", "output_dimension")
        normalize = members.switch("normalize", "normalized", "use_activation")
        members.refuse_rest(_NEUTRAL_FOR_EMBEDDINGS)
        work = Embedding(info, texts, labels, options)

        def encode() -> Reply:
            vectors = work.vectors(dimensions, normalize)
            embeddings = (
                [b'"%b"' % base64.b64encode(tensors.to_raw(row)) for row in vectors]
                if is_base64
                else rows_text(vectors)
            )
            data = [
                {"object": "embedding", "index": index, "embedding": orjson.Fragment(text)}
                for index, text in enumerate(embeddings)
            ]
            usage = {"prompt_tokens": work.token_count, "total_tokens": work.token_count}
            reply = {"object": "list", "data": data, "model": info.name, "usage": usage}
            return Reply(orjson.dumps(reply))

        return DecodedWork(work, encode)


class RerankCodec(TextCodec):
    is_coheres = False  # Its callers count on an id, and on scores from 0 to 1.

    def decode(self, request: Request, info: ModelInfo) -> DecodedWork:
        members: Members = request.message
        query, documents = members.take("query")[1], members.take("documents")[1]
        options, top_n = read_options(members), members.count("top_n", "top_k")
        if most := members.count("max_tokens_per_doc"):
            options = replace(
                options, max_second_length=most, truncate=options.truncate is not False
            )
        returns_documents, is_raw = members.switch("return_documents"), members.switch("raw_scores")
        is_raw = members.switch("use_activation", "activation") is False or is_raw
        members.refuse_rest(_NEUTRAL_FOR_RERANK)  # First, as `rank_fields` explains a missing text.
        pairs, labels = read_pairs_with_query(query, documents, "documents")
        work = Reranking(info, pairs, labels, options)
        activation = work.model.probability_activation if self.is_coheres else None

        def encode() -> Reply:
            order, scores = work.ranked("none" if is_raw else activation)
            results: list[dict[str, Any]] = []
            texts = rows_text(scores)
            for index in order[:top_n]:
                results.append({"index": index, "relevance_score": orjson.Fragment(texts[index])})
                if returns_documents:
                    results[-1]["document"] = {"text": pairs[index][1]}
            reply = {"model": info.name, "results": results}
            if self.is_coheres:
                meta = {
                    "api_version": {"version": "2"},
                    "tokens": {"input_tokens": work.token_count},
                }
                return Reply(orjson.dumps({"id": str(uuid.uuid4()), **reply, "meta": meta}))
            return Reply(orjson.dumps({**reply, "usage": {"total_tokens": work.token_count}}))

        return DecodedWork(work, encode)


class CohereRerankCodec(RerankCodec):
    is_coheres = True
