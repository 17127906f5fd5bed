"""Embeddings and reranking in the forms of Hugging Face, Text Embeddings Inference and Cohere."""

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from support import text_models as models
from support import zoo
from support.server import Server
from support.text_models import TABLE, ids_of, mean_of, modules, put_text_model, unit

KEY = {"authorization": "Bearer k"}
CLASSES = """(float[n, 6] logits) {{
    states = Gather(table, input_ids)
    axes = Constant<value = int64[1] {{1}}>()
    logits = ReduceSum<keepdims = 0>(states, axes)
}}"""
LABELS = {str(index): label for index, label in enumerate("uvwxyz")}
RANKING = {"query": "d", "texts": ["a", "c c", "b"]}  # Their logits are 7, 15 and 8.
LONG = "b " * 14 + "a"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialects")
    prompts = {"config_sentence_transformers.json": {"prompts": {"query": "query "}}}
    put_text_model(folder / "default", files=prompts)
    put_text_model(folder / "unscaled", files={"modules.json": modules("Pooling")})
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    put_text_model(folder / "scorer", models.SCORER, files={"config.json": identity})
    unsquashed = {"config.yaml": {"text": {"activation": "none"}}}
    put_text_model(folder / "unsquashed", models.SCORER, files=unsquashed)
    config = {"architectures": ["BertForSequenceClassification"], "id2label": LABELS}
    put_text_model(folder / "classes", CLASSES, files=models.BARE_EXPORT | {"config.json": config})
    with Server(folder, "--demo", "--api-key=k") as server:
        server.post = lambda path, **body: server.http.post(path, json=body, headers=KEY)
        server.get = lambda path: server.http.get(path, headers=KEY)
        yield server
        assert server.errors() == ""


def sigmoid(logit):
    return pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-7)


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_inference_client_embeds_and_compares(served):
    client = InferenceClient(f"{served.url}/models/default", token="k")
    assert_close(client.feature_extraction("a b"), mean_of("a b"))
    assert_close(client.feature_extraction(["a", "b"]), [mean_of("a"), mean_of("b")])
    assert_close(client.feature_extraction("a", prompt_name="query"), mean_of("query a"))
    assert_close(client.feature_extraction("a", normalize=False), TABLE[ids_of("a")].mean(axis=0))
    cut = client.feature_extraction(LONG, truncate=True, truncation_direction="left")
    assert_close(cut, mean_of(LONG[2:]))
    assert_close(client.sentence_similarity("a", ["a", "b"]), [1, mean_of("a") @ mean_of("b")])

    at_teis_route = InferenceClient(f"{served.url}/embed", token="k")
    assert_close(at_teis_route.feature_extraction("a", dimensions=2), [unit(mean_of("a")[:2])])


def test_ranking_at_the_models_url(served):
    ranked = [{"index": 1, "score": 15}, {"index": 2, "score": 8}, {"index": 0, "score": 7}]
    assert served.post("/models/scorer", **RANKING).json() == ranked
    best = served.post("/models/scorer", inputs=RANKING, parameters={"top_k": 1})
    assert best.json() == ranked[:1]
    client = InferenceClient(f"{served.url}/models/scorer", token="k")
    (scored,) = client.text_classification({"text": "d", "text_pair": "c c"})
    assert scored.score == 15


@pytest.mark.parametrize("base", ["", "/models/unscaled", "/models/unscaled/versions/1"])
def test_embed_gives_a_list_and_normalises_unless_told_not_to(served, base):
    assert_close(served.post(f"{base}/embed", inputs="a").json(), [mean_of("a")])
    assert_close(served.post(f"{base}/embed", inputs=[ids_of("a")]).json(), [mean_of("a")])
    reply = served.post(f"{base}/embed", inputs=[LONG], normalize=False, truncate=True)
    assert_close(reply.json(), [TABLE[ids_of(LONG[:-1])].mean(axis=0)])


def test_rerank_gives_scores_from_0_to_1_unless_told_not_to(served):
    ranked = served.post("/models/scorer/rerank", **RANKING, return_text=True).json()
    assert ranked == [
        {"index": index, "score": sigmoid(logit), "text": RANKING["texts"][index]}
        for index, logit in ((1, 15), (2, 8), (0, 7))
    ]
    raw = served.post("/models/scorer/rerank", **RANKING, raw_scores=True).json()
    assert raw[0] == {"index": 1, "score": 15}
    assert served.post("/models/unsquashed/rerank", **RANKING).json() == raw
    leftward = {"truncate": True, "truncation_direction": "Left", "raw_scores": True}
    cut = served.post("/models/scorer/rerank", query="d", texts=[LONG], **leftward)
    assert cut.json() == [{"index": 0, "score": 11 * 5 + 4 + 3}]


def test_predict_takes_a_flat_list_for_a_pair(served):
    def predict(inputs, **members):
        return served.post("/models/classes/predict", inputs=inputs, **members).json()

    logits = TABLE[ids_of("a [SEP] b")].sum(axis=0)
    shares = np.exp(logits) / np.exp(logits).sum()
    assert predict(["a", "b"]) == [
        {"label": LABELS[str(at)], "score": pytest.approx(shares[at], abs=1e-6)}
        for at in np.argsort(-logits)
    ]
    assert predict([["a"], ["a", "b"]]) == [predict("a"), predict(["a", "b"])]
    assert predict(["a", "b"], raw_scores=True)[0]["score"] == pytest.approx(logits.max())
    assert "its own list" in predict(["a", "b", "c"])["error"]
    (scored,) = served.post("/models/scorer/predict", inputs=["d", "a"]).json()
    assert scored["score"] == sigmoid(7)


def test_tokenize_counts_bytes_and_cuts_nothing(served):
    def special(token_id, text):
        return {"id": token_id, "text": text, "special": True, "start": None, "stop": None}

    own = [
        {"id": 1, "text": "é", "special": False, "start": 0, "stop": 2},
        {"id": 4, "text": "a", "special": False, "start": 3, "stop": 4},
    ]
    whole = [special(2, "[CLS]"), *own, special(3, "[SEP]")]
    assert served.post("/tokenize", inputs="é a").json() == [whole]
    assert served.post("/tokenize", inputs=["é a", ""], add_special_tokens=False).json() == [
        own,
        [],
    ]
    (prompted,) = served.post("/tokenize", inputs=LONG, prompt_name="query").json()
    assert [each["id"] for each in prompted] == ids_of(f"query {LONG}")


def test_info_and_health(served):
    info = served.get("/info").json()
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert (info["model_id"], info["model_dtype"]) == ("default", "float32")
    assert (info["max_input_length"], info["auto_truncate"]) == (16, False)
    assert {type(value) for key, value in info.items() if key.startswith("max_")} == {int}
    scorer, classes = (served.get(f"/models/{it}/info").json() for it in ("scorer", "classes"))
    assert scorer["model_type"]["reranker"]["label2id"] == {"LABEL_0": 0}
    assert classes["model_type"]["classifier"]["id2label"] == LABELS
    assert served.get("/models/iris/info").status_code == 400

    assert served.get("/models/scorer/health").status_code == 200
    assert served.get("/models/absent/health").status_code == 404
    without_key = ("/health", "/info", "/models/scorer/health")
    assert [served.http.get(path).status_code for path in without_key] == [200, 401, 401]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/embed", {"inputs": LONG}, 400, '"truncate": true'),
        ("/embed", {"input": "a"}, 400, "inputs is missing"),
        ("/embed", {"inputs": "a", "pooling": "cls"}, 400, "'pooling'"),
        ("/models/absent/embed", {"inputs": "a"}, 404, "unknown model"),
        ("/models/default/embed", {"inputs": "a", "model": "scorer"}, 400, "the path another"),
        ("/rerank", RANKING, 400, "gives embeddings"),
        ("/models/scorer/rerank", {"query": "a"}, 400, "texts"),
        ("/predict", {"inputs": "a"}, 400, "gives embeddings"),
        ("/tokenize", {"inputs": "a", "truncate": True}, 400, "'truncate'"),
        ("/tokenize", {"inputs": ["a" * 100_001] * 2}, 413, "200000"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_teis_refusals(served, path, body, status, words):
    reply = served.post(path, **body)
    assert (reply.status_code, reply.json()["error_type"]) == (status, "Validation")
    assert words in reply.json()["error"]


def test_coheres_rerank(served):
    def rerank(**members):
        body = {"model": "scorer", "query": "d", "documents": RANKING["texts"]} | members
        return served.post("/v2/rerank", **body).json()

    reply = rerank(top_n=1, priority=3)
    assert reply["results"] == [{"index": 1, "relevance_score": sigmoid(15)}]
    assert reply["id"] != rerank()["id"]
    assert reply["meta"]["tokens"] == {"input_tokens": 16}
    assert "has 19 tokens" in rerank(documents=[LONG])["message"]
    for most, logit in ((1, 5 + 3), (4096, 12 * 5 + 3)):
        (cut,) = rerank(documents=[LONG], max_tokens_per_doc=most, raw_scores=True)["results"]
        assert cut["relevance_score"] == logit


@pytest.mark.parametrize(
    ("predict_route", "health_route"), [("/predict", "/info"), ("/models/x", "/models/x/health")]
)
def test_a_hosting_route_of_the_same_path_wins(start_server, tmp_path, predict_route, health_route):
    server = start_server(
        zoo.write(tmp_path, "echo_float"),
        *(f"--predict-route={predict_route}", f"--health-route={health_route}", "--api-key=k"),
    )
    request = {"json": {"instances": [[1.5]]}, "headers": KEY}
    assert server.http.post(predict_route, **request).json() == {"predictions": [[1.5]]}
    assert server.http.get(health_route).json() == {"ready": True}
    paths = server.http.get("/openapi.json", headers=KEY).json()["paths"]
    assert paths[predict_route]["post"]["summary"] == paths["/invocations"]["post"]["summary"]
