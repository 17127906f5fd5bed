"""Drives Cohere's, LlamaIndex's, Haystack's and LangChain's clients, unmodified.

Arguments: the server's URL, a query and documents. It prints each client's answer, or its error.
"""

import json
import sys

import cohere
from haystack import Document
from haystack.components.embedders import OpenAIDocumentEmbedder
from haystack.utils import Secret
from haystack_integrations.components.embedders.huggingface_api import (
    HuggingFaceAPIDocumentEmbedder,
)
from haystack_integrations.components.rankers.cohere import CohereRanker
from haystack_integrations.components.rankers.huggingface_api import HuggingFaceTEIRanker
from haystack_integrations.components.rankers.huggingface_api.ranker import TruncationDirection
from langchain_openai import OpenAIEmbeddings
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.postprocessor.cohere_rerank import CohereRerank
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

URL, QUERY, *TEXTS = sys.argv[1:]
KEY = Secret.from_token("k")
CUTTING = {"extra_body": {"truncate": True}}


def by_llama_index(ranker):
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
    return [(each.text, each.score) for each in ranker.postprocess_nodes(nodes, query_str=QUERY)]


def by_haystack(component, **options):
    return component.run(documents=[Document(content=text) for text in TEXTS], **options)[
        "documents"
    ]


def ranked_by_haystack(ranker, **options):
    return [(each.content, each.score) for each in by_haystack(ranker, query=QUERY, **options)]


def cohere_rerank(model, **options):
    client = cohere.ClientV2(api_key="k", base_url=URL)
    reply = client.rerank(model=model, query=QUERY, documents=TEXTS, **options)
    return [(TEXTS[each.index], each.relevance_score) for each in reply.results]


def llama_index_cohere(model):
    return by_llama_index(CohereRerank(model=model, api_key="k", base_url=URL, max_retries=0))


def llama_index_tei_rerank(model):
    base_url = f"{URL}/models/{model}"
    return by_llama_index(TextEmbeddingInference(base_url=base_url, auth_token="Bearer k"))


def haystack_cohere(model):
    return ranked_by_haystack(CohereRanker(model=model, api_key=KEY, api_base_url=URL))


def haystack_tei_rerank(**options):
    """It drops its URL's path, so it reaches only the default model."""
    return ranked_by_haystack(HuggingFaceTEIRanker(url=URL, token=KEY), **options)


def llama_index_tei(model):
    embedder = TextEmbeddingsInference(model, base_url=f"{URL}/models/{model}", auth_token="k")
    return embedder.get_text_embedding_batch(TEXTS)


def llama_index_openai(model, **options):
    embedder = OpenAILikeEmbedding(model, api_base=f"{URL}/v1", api_key="k", **options)
    return embedder.get_text_embedding_batch(TEXTS)


def haystack_tei(model):
    embedder = HuggingFaceAPIDocumentEmbedder(
        "text_embeddings_inference", {"url": f"{URL}/models/{model}"}, KEY, normalize=True
    )
    return [each.embedding for each in by_haystack(embedder)]


def haystack_openai(model):
    embedder = OpenAIDocumentEmbedder(KEY, model, api_base_url=f"{URL}/v1", raise_on_failure=True)
    return [each.embedding for each in by_haystack(embedder)]


def langchain_openai(model, **options):
    embedder = OpenAIEmbeddings(
        base_url=f"{URL}/v1", api_key="k", model=model, check_embedding_ctx_length=False, **options
    )
    return embedder.embed_documents(TEXTS)


def outcome(client, *arguments, **options):
    try:
        return client(*arguments, **options)
    except Exception as error:
        return repr(error) + str(error)


RANKERS = (cohere_rerank, llama_index_cohere, llama_index_tei_rerank, haystack_cohere)
EMBEDDERS = (llama_index_tei, llama_index_openai, haystack_tei, haystack_openai, langchain_openai)
outcomes = {
    f"{client.__name__} {model}": outcome(client, model)
    for clients, kind in ((RANKERS, "scorer"), (EMBEDDERS, "embedder"))
    for client in clients
    for model in (kind, f"cutting-{kind}")
}
outcomes |= {
    "haystack_tei_rerank scorer": outcome(haystack_tei_rerank),
    "haystack_tei_rerank asking scorer": outcome(
        haystack_tei_rerank, truncation_direction=TruncationDirection.RIGHT
    ),
    "cohere_rerank asking scorer": outcome(cohere_rerank, "scorer", max_tokens_per_doc=4096),
    "llama_index_openai asking embedder": outcome(
        llama_index_openai, "embedder", additional_kwargs=CUTTING
    ),
    "langchain_openai asking embedder": outcome(langchain_openai, "embedder", model_kwargs=CUTTING),
}
print(json.dumps(outcomes))
