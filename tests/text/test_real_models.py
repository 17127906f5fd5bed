"""Real models from the hub."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from support.doc_examples import aimed_at
from support.programs import run
from support.server import ROOT

QUERY = "Where can I get coffee in Zürich?"
TEXTS = [
    *("a", "?", " ", "  spaces\tand\nlines  ", "Das Café an der Bahnhofstraße öffnet früh."),
    *(
        "Ça coûte 3,50 €, naïve façade",
        "東京で美味しいコーヒーを飲む",
        "서울의 카페",
        "Кофе в Москве",
    ),
    *("I ❤️ coffee ☕🎉👩‍👩‍👧", "e\u0301 and \u00e9\x00\u200b", "[SEP] [CLS] [MASK] literally"),
    *("word " * 254, "word " * 255, "The river flows past the old mill. " * 100),
]


def embeddings(server, model, texts, **members):
    body = {"model": model, "input": texts, "truncate": True} | members
    reply = server.http.post("/v1/embeddings", json=body).raise_for_status()
    return np.float32([each["embedding"] for each in reply.json()["data"]])


@pytest.mark.full
def test_minilm_from_the_hub_and_its_quantised_form(start_server):
    hub = "hf://Xenova/all-MiniLM-L6-v2"
    server = start_server(hub, f"quantised={hub}/onnx/model_quantized.onnx")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.S)[1]
    assert run(sys.executable, "-c", aimed_at(server, example)) == "384\n"

    for name in ("all-MiniLM-L6-v2", "quantised"):
        text = server.http.get(f"/v1/models/{name}/metadata").json()["text"]
        assert (text["max_length"], text["pooling"], text["normalize"]) == (256, "mean", True)
        assert text["origins"]["pooling"] == "1_Pooling/config.json"

    exact, rough = (embeddings(server, name, TEXTS) for name in ("all-MiniLM-L6-v2", "quantised"))
    assert (exact * rough).sum(axis=1).min() > 0.9
    for at, text in enumerate(TEXTS):
        assert embeddings(server, "quantised", text).tolist() == [rough[at].tolist()]
        np.testing.assert_allclose(
            embeddings(server, "all-MiniLM-L6-v2", text)[0], exact[at], atol=1e-5
        )


def peer_answers(folder, part):
    """It leaves its models in the folder."""
    (folder / "texts.json").write_text(json.dumps([QUERY, *TEXTS]))
    peer = Path(__file__).with_name("sentence_transformers_peer.py")
    run(ROOT / "build/reference/bin/python", peer, folder, part)
    return json.loads((folder / "answers.json").read_text())


def largest_errors(server, expected_vectors):
    return {
        f"{name} {members or ''}": float(
            np.abs(embeddings(server, name, TEXTS, **members) - vectors).max()
        )
        for name, members, vectors in expected_vectors
    }


@pytest.mark.reference
@pytest.mark.timeout(900)
def test_prompts_dense_layers_and_decoders_against_sentence_transformers(start_server, tmp_path):
    expected = peer_answers(tmp_path, "other_kinds")
    (tmp_path / "server.yaml").write_text("text: {truncate: true}")
    server = start_server(tmp_path, "--config", tmp_path / "server.yaml")

    differences = largest_errors(server, expected["vectors"])
    for name, members, vectors in expected["vectors"]:
        client = InferenceClient(f"{server.url}/models/{name}")
        found = client.feature_extraction(TEXTS, prompt_name=members.get("input_type"))
        differences[f"{name} {members or ''} by its URL"] = float(np.abs(found - vectors).max())
    for name, cosines in expected["similarities"].items():
        found = InferenceClient(f"{server.url}/models/{name}").sentence_similarity(QUERY, TEXTS)
        differences[f"{name} similarity"] = float(np.abs(np.subtract(found, cosines)).max())
    print(f"{server.output()}largest errors: {differences}")
    assert {name: each for name, each in differences.items() if not each < 1e-4} == {}


@pytest.mark.reference
@pytest.mark.timeout(900)
def test_against_sentence_transformers(start_server, tmp_path):
    expected = peer_answers(tmp_path, "encoders")
    server = start_server(tmp_path, "hub=hf://Xenova/all-MiniLM-L6-v2")

    for name in ("embedder", "scorer"):
        assert server.http.get(f"/v1/models/{name}/metadata").json()["batching"]["safe"]
    differences = largest_errors(server, expected["vectors"])
    body = {"model": "scorer", "query": QUERY, "documents": TEXTS, "truncate": True}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    errors = [abs(each["relevance_score"] - expected["scores"][each["index"]]) for each in results]
    ranking = {"query": QUERY, "texts": TEXTS, "truncate": True}
    for path, scores in (
        ("/models/scorer", expected["scores"]),
        ("/models/scorer/rerank", 1 / (1 + np.exp(-np.array(expected["scores"])))),
    ):
        ranked = server.http.post(path, json=ranking).json()
        errors += [abs(each["score"] - scores[each["index"]]) for each in ranked]
    print(f"{server.output()}largest errors: scores {max(errors):.1e}, vectors {differences}")
    assert {name: each for name, each in differences.items() if not each < 1e-4} == {}
    assert len(errors) == 3 * len(TEXTS) and max(errors) < 1e-3
