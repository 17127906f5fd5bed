"""Cohere's, LlamaIndex's, Haystack's and LangChain's clients, with a document that is too long."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from support.programs import install, run
from support.text_models import SCORER, mean_of, put_text_model

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

PACKAGES = (
    *("cohere", "langchain-openai", "haystack-ai", "cohere-haystack", "huggingface-api-haystack"),
    *("llama-index-embeddings-openai-like", "llama-index-embeddings-text-embeddings-inference"),
    *("llama-index-postprocessor-cohere-rerank", "llama-index-postprocessor-tei-rerank"),
)
TEXTS = ["a", "b " * 14 + "c d"]
# The clients that need `text.truncate`, with what each says without it.
# The others ask for truncation by themselves.
REFUSED = {
    "cohere_rerank scorer": "at most 16",
    "llama_index_cohere scorer": "at most 16",
    "llama_index_tei_rerank scorer": "TypeError",  # It takes the error's two members for scores.
    "haystack_tei_rerank scorer": "at most 16",
    "llama_index_openai embedder": "at most 16",
    "haystack_openai embedder": "at most 16",
    "langchain_openai embedder": "at most 16",
}


def test_each_client_gets_the_right_answer_or_a_refusal(start_server, tmp_path):
    cutting = {"config.yaml": {"text": {"truncate": True}}}
    for prefix, files in (("", {}), ("cutting-", cutting)):
        put_text_model(tmp_path / f"models/{prefix}embedder", files=files)
        put_text_model(tmp_path / f"models/{prefix}scorer", SCORER, files=files)
    server = start_server(tmp_path / "models", "--default-model=scorer", "--api-key=k")
    python = install(tmp_path / "clients", *PACKAGES) / "python"
    peer = Path(__file__).parent / "peers/use_text_clients.py"
    env = os.environ | {"HAYSTACK_TELEMETRY_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1"}
    outcomes = json.loads(run(python, peer, server.url, "d", *TEXTS, env=env))

    errors = {name: each for name, each in outcomes.items() if isinstance(each, str)}
    assert errors.keys() == REFUSED.keys(), errors
    for name, outcome in outcomes.items():
        if name in REFUSED:
            assert REFUSED[name] in outcome
        elif name.endswith("scorer"):
            assert outcome == [[TEXTS[1], 1], ["a", pytest.approx(1 / (1 + np.exp(-7)))]], name
        else:
            expected = [mean_of("a"), mean_of("b " * 14)]
            np.testing.assert_allclose(outcome, expected, atol=1e-6, err_msg=name)
