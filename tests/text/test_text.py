"""Embeddings and reranking, through OpenAI's own client where it has a call for them."""

import json

import numpy as np
import openai
import pytest

from support import text_models as models
from support.folders import QUICK_POLL, write
from support.metrics import metric
from support.server import FREE_PORTS, Server, run_cli, wait_until
from support.text_models import BARE_EXPORT, TABLE, ids_of, mean_of, modules, put_text_model, unit

FIRST_TOKEN = {
    "modules.json": modules("Pooling"),
    "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    "sentence_bert_config.json": {"max_seq_length": 5, "do_lower_case": True},
}
PROMPTS = "config_sentence_transformers.json"
PLAIN_NORMALIZER = {"type": "BertNormalizer", "clean_text": True, "lowercase": False}
PLAIN_NORMALIZER |= {"handle_chinese_chars": True, "strip_accents": None}
CASED = {"tokenizer.json": models.tokenizer() | {"normalizer": PLAIN_NORMALIZER}}
UNMARKED = {"tokenizer.json": models.tokenizer() | {"post_processor": None}}
PROJECTED = models.POOLED.replace("sentence_embedding", "text_embeds").replace(
    "token_embeddings", "last_hidden_state"
)
POSITIONED = {
    "body": models.ENCODER.replace("input_ids", "position_ids"),
    "more_inputs": ", int64[n, length] position_ids",
}
# Zero divided by zero for a text with "a" in it, whose id is 4.
UNDEFINED = """(float[n, {0}, 1] last_hidden_state) {{
    four = Constant<value = int64 {{4}}>()
    axes = Constant<value = int64[1] {{2}}>()
    shifted = Sub(input_ids, four)
    floats = Cast<to = 1>(shifted)
    ratio = Div(floats, floats)
    last_hidden_state = Unsqueeze(ratio, axes)
}}"""
UNDEFINED_SCORE = models.SCORER.replace(
    "logits = Cast<to = 1>(total)",
    "four = Constant<value = int64 {{4}}>() less = Sub(total, four) "
    "floats = Cast<to = 1>(less) logits = Sqrt(floats)",
)
WIDE, BIAS, NARROW = TABLE[:8], TABLE[:8, 0].copy(), TABLE[:8, :3].T.copy()
OVERRIDES = {
    "pooling": "max",
    "normalize": True,
    "max_length": 6,
    "truncate": True,
    "prefix": "query ",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    for name, options in {
        "plain": {},
        "fixed": {"length": 8},
        "first": {"files": FIRST_TOKEN},
        "configured": {"files": FIRST_TOKEN | {"config.yaml": {"text": OVERRIDES}}},
        "last": {"files": {"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}},
        "pooled": {"body": models.POOLED},
        "quantised": {"body": models.QUANTISED},
        "scorer": {"body": models.SCORER, "files": {"config.json": identity}},
        "squashed": {"body": models.SCORER},
        "dense": {"files": {"modules.json": modules("Pooling", "Dense")}},
        "prompted": {
            "files": {
                "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
                "config_sentence_transformers.json": {
                    "prompts": {"q": "a "},
                    "default_prompt_name": "q",
                },
            }
        },
        "leftward": {
            "files": {
                "tokenizer_config.json": {"model_max_length": 3, "truncation_side": "left"},
                "config_sentence_transformers.json": {"truncate_dim": 2},
                "config.yaml": {"text": {"truncate": True}, "queue": {"max_requests": 1}},
            }
        },
        "export": {"files": BARE_EXPORT},
        "layered": {},
        "decoder": {
            "body": models.DECODER,
            "more_inputs": models.DECODER_INPUTS,
            "files": {
                "config.json": {"model_type": "qwen3"},
                "1_Pooling/config.json": {"pooling_mode": "lasttoken"},
            },
        },
        "e5": {"files": {"config.yaml": {"text": {"prompts": {"query": "c ", "passage": "d "}}}}},
        "projected": {"body": PROJECTED, "files": BARE_EXPORT},
        "lowered": {"files": CASED | {"tokenizer_config.json": {"do_lower_case": True}}},
        "roberta": POSITIONED | {"files": {"config.json": {"model_type": "roberta"}}},
        "bert": POSITIONED | {"files": {"config.json": {"model_type": "bert"}}},
        "searcher": {"files": {PROMPTS: {"prompts": {"query": "query ", "passage": "d "}}}},
        "unmarked": {"files": UNMARKED},
        "undefined": {"body": UNDEFINED},
        "unscored": {"body": UNDEFINED_SCORE},
        "bare": {"files": {"tokenizer.json": None}},
        "broken": {"files": {"tokenizer.json": {"model": 1}}},
    }.items():
        put_text_model(folder / name, **options)
    models.put_dense_layers(folder / "layered", (WIDE, BIAS, "Tanh"), (NARROW, None, "Identity"))
    with Server(folder, "--demo") as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        yield server
        assert server.errors() == ""


def embed(server, model, given, **options):
    reply = server.openai.embeddings.create(model=model, input=given, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.float32([each.embedding for each in reply.data])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_texts_of_many_lengths_come_back_in_order(served, options):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(list("abcd"), random.integers(1, 15))) for _ in range(300)]
    np.testing.assert_allclose(
        embed(served, "plain", texts, **options), list(map(mean_of, texts)), atol=1e-6
    )


def test_the_other_forms_of_a_request(served):
    for given in ("a b", ids_of("a b"), [ids_of("a b")]):
        np.testing.assert_allclose(embed(served, "Org/plain:1", given), [mean_of("a b")], atol=1e-6)
    np.testing.assert_allclose(
        embed(served, "plain", "a", dimensions=2), [unit(mean_of("a")[:2])], atol=1e-6
    )
    assert (
        served.openai.embeddings.create(model="plain", input=["a", "a b"]).usage.prompt_tokens == 7
    )
    assert "plain" in [each.id for each in served.openai.models.list()]
    assert served.openai.models.retrieve("plain").id == "plain"


@pytest.mark.parametrize(
    ("model", "text", "expected"),
    [
        ("fixed", "a b", mean_of("a b")),
        ("first", "A B", TABLE[2]),
        ("leftward", "a b c", mean_of("c")[:2]),
        ("last", "a b", unit(TABLE[3])),
        ("pooled", "a b", unit(TABLE[ids_of("a b")].min(axis=0))),
        ("projected", "a b", TABLE[ids_of("a b")].min(axis=0)),
        ("lowered", "A B", mean_of("a b")),
        ("roberta", "a b", unit(TABLE[2:6].mean(axis=0))),
        ("roberta", "a [UNK] b", unit(TABLE[[2, 3, 1, 4, 5]].mean(axis=0))),  # 1 is its padding.
        ("bert", "a b", unit(TABLE[:4].mean(axis=0))),
        ("decoder", "a b c", unit(TABLE[3] + TABLE[4])),
        ("layered", "a", unit(NARROW @ np.tanh(WIDE @ TABLE[ids_of("a")].mean(axis=0) + BIAS))),
        ("configured", "A a b c d", unit(TABLE[ids_of("query a a b")].max(axis=0))),
    ],
)
def test_pooling_and_the_rest_follow_the_files_and_the_config(served, model, text, expected):
    np.testing.assert_allclose(embed(served, model, text), [expected], atol=1e-6)


def test_the_banner_and_metadata_say_where_each_setting_came_from(served):
    assert 'max_length 16 (tokenizer_config.json); pooling "mean" (1_Pooling/' in served.output()
    text = served.http.get("/v1/models/first/metadata").json()["text"]
    assert (text["pooling"], text["normalize"], text["max_length"]) == ("first", False, 5)
    assert text["origins"]["normalize"] == "modules.json"


def test_text_is_off_with_the_config_that_turns_it_on(served, start_server, tmp_path):
    with pytest.raises(openai.BadRequestError, match="1_Pooling") as refusal:
        embed(served, "export", "a")
    line = "text: {pooling: mean, normalize: true, max_length: 16}"
    assert refusal.value.body["message"].endswith(line) and line in served.output()

    write(tmp_path / "server.yaml", line)
    export = put_text_model(tmp_path / "export", files=BARE_EXPORT)
    first = put_text_model(tmp_path / "first", files=FIRST_TOKEN)
    server = start_server(export, first, "--demo", "--config", tmp_path / "server.yaml")
    for model, expected in (("export", mean_of("a b")), ("first", unit(TABLE[2]))):
        reply = server.http.post("/v1/embeddings", json={"model": model, "input": "a b"}).json()
        np.testing.assert_allclose(reply["data"][0]["embedding"], expected, atol=1e-6)
    assert 'pooling "mean", normalize true (--config)' in server.output()


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"user": "u", "task": None, "output_dtype": "float"}, mean_of("a b c")),
        ({"prompt_name": "query"}, mean_of("query a b c")),
        ({"input_type": "search_query"}, mean_of("query a b c")),
        ({"input_type": "document"}, mean_of("d a b c")),
        ({"task": "retrieval.passage"}, mean_of("d a b c")),
        ({"normalize": False}, TABLE[ids_of("a b c")].mean(axis=0)),
        ({"normalized": False}, TABLE[ids_of("a b c")].mean(axis=0)),
        ({"output_dimension": 2}, unit(mean_of("a b c")[:2])),
        ({"truncate_prompt_tokens": 3}, mean_of("a")),
        ({"truncate_prompt_tokens": 3, "truncation_side": "left"}, mean_of("c")),
        ({"input": "a " + "b " * 14, "truncate": "START"}, mean_of("b " * 14)),
        ({"input": ids_of("a " + "b " * 14), "truncate": "START"}, mean_of("b " * 14)),
        ({"input": "b " * 14 + "a", "truncation": True}, mean_of("b " * 14)),
    ],
    ids=lambda each: str(each)[:50],
)
def test_other_providers_members_are_honoured(served, members, expected):
    vectors = embed(served, "searcher", "a b c", extra_body=members)
    np.testing.assert_allclose(vectors, [expected], atol=1e-6)


def test_prompts_from_the_config(served):
    for members, text in (({}, "a"), ({"task": "query"}, "c a"), ({"task": "document"}, "d a")):
        vectors = embed(served, "e5", "a", extra_body=members)
        np.testing.assert_allclose(vectors, [mean_of(text)], atol=1e-6)


@pytest.mark.parametrize("model", ["quantised", "layered", "decoder"])
def test_a_text_has_one_vector_in_any_company(served, model):
    alone, among = embed(served, model, "a"), embed(served, model, list("abcd") * 8)
    assert among[::4].tolist() == alone.tolist() * 8


def test_long_text_is_refused_unless_truncation_is_asked_for(served):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 22 tokens.* at most 16"):
        embed(served, "plain", ["a", "b " * 20])
    for given in ("b " * 20, ids_of("b " * 20)):
        cut = embed(served, "plain", given, extra_body={"truncate": True})
        np.testing.assert_allclose(cut, [mean_of("b " * 14)], atol=1e-6)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"input": ""}, 400, "input is empty"),
        ({"input": []}, 400, "input is empty"),
        ({"input": ["a", None]}, 400, "input[1] is null"),
        ({"input": "\ud83d"}, 400, "surrogate"),
        ({"input": [2, 99, 3]}, 400, "vocabulary"),
        ({"input": ids_of("a " * 4998)}, 400, "5000 tokens"),
        ({"input": [[4, 5]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [2, 5]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [4, 5], "model": "unmarked"}, 400, "check_embedding_ctx_length=False"),
        ({"input": [2, 3], "model": "searcher", "task": "query"}, 400, "cannot take task"),
        ({"input": "a", "input_type": "query"}, 400, "no such prompt"),
        ({"input": "a", "model": "searcher", "prompt_name": "q"}, 400, "'query', 'passage'"),
        ({"input": "a", "model": "searcher", "task": "separation"}, 400, "no such prompt"),
        ({"input": "a", "late_chunking": True}, 400, "late_chunking is not supported"),
        ({"input": "a", "embedding_type": "binary"}, 400, "embedding_type"),
        ({"input": "a", "dimension": 2}, 400, "'dimension'"),
        ({"input": "a", "dimensions": 2, "output_dimension": 3}, 400, "disagree"),
        ({"input": "a", "truncate_prompt_tokens": 17}, 400, "3 to 16"),
        ({"input": ["b b", "a", "c"], "model": "undefined"}, 400, "infinity for input[1]"),
        ({"input": "a", "dimensions": 7}, 400, "gives 6"),
        ({"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ({"input": ["a"] * 2049}, 413, "2048"),
        ({"input": "a" * 200_001}, 413, "200000"),
        ({"input": ["a" * 200_000] * 21}, 413, "4000000"),
        ({"input": "a", "model": "nothing"}, 404, "unknown model"),
        ({"input": "a", "model": "iris"}, 400, "no input 'input_ids'"),
        ({"input": "a", "model": "bare"}, 400, "no tokenizer.json"),
        ({"input": "a", "model": "broken"}, 400, "tokenizer.json cannot be read"),
        ({"input": "a", "model": "dense"}, 400, "'Dense'"),
        ({"input": "a", "model": "prompted"}, 400, "pooling that is not supported"),
        ({"input": "a", "model": "scorer"}, 400, "use /v1/rerank"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_refusals(served, body, status, words):
    reply = served.http.post("/v1/embeddings", content=json.dumps({"model": "plain"} | body))
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")
    assert words in reply.json()["error"]["message"]


def test_reranking(served):
    def rerank(model="scorer", **body):
        body = {"model": model, "query": "d d", "documents": ["b", {"text": "c c"}, "", "b"]} | body
        return served.http.post("/v1/rerank", json=body).json()

    ranked = [(each["index"], each["relevance_score"]) for each in rerank()["results"]]
    assert ranked == [(1, 15), (0, 8), (3, 8), (2, 3)]
    (best,) = rerank(top_n=1, return_documents=True)["results"]
    assert best["document"] == {"text": "c c"}
    assert rerank("squashed")["results"][-1]["relevance_score"] == pytest.approx(
        1 / (1 + np.exp(-3))
    )
    assert rerank("squashed", documents=["d d d", "d d d d d d"])["results"][0]["index"] == 1
    assert rerank(documents=[])["results"] == []
    assert "with documents[0] has 25 tokens" in rerank(documents=["a " * 20])["error"]["message"]
    assert rerank(documents=["a " * 20], truncate=True)["results"][0]["relevance_score"] == 47
    assert len(rerank(top_k=2, rank_fields=["text"])["results"]) == 2
    assert rerank("squashed", raw_scores=True)["results"][0]["relevance_score"] == 15
    titled = rerank(documents=[{"title": "a"}], rank_fields=["title"])
    assert "rank_fields is not supported" in titled["error"]["message"]
    assert rerank(max_tokens_per_doc=1)["results"][0] == {"index": 1, "relevance_score": 9}
    assert "infinity for the query with documents[2]" in rerank("unscored")["error"]["message"]
    assert "use /v1/embeddings" in rerank("plain")["error"]["message"]


def test_tensor_routes_and_metrics_work_for_the_same_model(served):
    inputs = {"input_ids": [[4]], "attention_mask": [[1]], "token_type_ids": [[0]]}
    reply = served.http.post("/v1/models/last:predict", json={"inputs": inputs})
    assert np.float32(reply.json()["outputs"]).tolist() == [[TABLE[4].tolist()]]
    embed(served, "last", "a")
    labels = {"model": "last", "version": "1", "dialect": "text", "outcome": "success"}
    assert metric(served.http, "onnxserve_requests_total", **labels)


def test_a_request_is_not_refused_for_its_own_parts_in_the_queue(served):
    assert len(embed(served, "leftward", ["a"] * 2000)) == 2000


def test_the_deadline_covers_tokenising(start_server, tmp_path):
    server = start_server(put_text_model(tmp_path / "m"), "--request-timeout=0.001")
    reply = server.http.post("/v1/embeddings", json={"input": [*["a"] * 2000, "a " * 20]})
    assert reply.status_code == 504  # And not the 400 that the last text would get.


def test_a_change_to_the_files_beside_a_model_reloads_it(start_server, tmp_path):
    server = start_server(put_text_model(tmp_path / "m"), QUICK_POLL)
    write(tmp_path / "m/1_Pooling/config.json", '{"pooling_mode": "cls"}')
    for path in (tmp_path / "m").rglob("*.*"):  # An update waits for all of a version's files.
        path.touch()

    def vector():
        return server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"][0][
            "embedding"
        ]

    wait_until(lambda: np.allclose(vector(), unit(TABLE[2])))


def test_without_the_extra_it_says_so(start_server, tmp_path):
    write(tmp_path / "site/sitecustomize.py", "import sys; sys.modules['tokenizers'] = None")
    server = start_server(
        put_text_model(tmp_path / "m"), env={"PYTHONPATH": str(tmp_path / "site")}
    )
    reply = server.http.post("/v1/embeddings", json={"input": "a"})
    assert 'pip install ".[text]"' in reply.json()["error"]["message"]


def test_a_text_config_that_cannot_be_met_fails_the_load(tmp_path):
    folder = put_text_model(tmp_path / "m", files={"config.yaml": {"text": {"pooling": "none"}}})
    result = run_cli(folder, *FREE_PORTS)
    assert result.returncode == 1 and "text.pooling is none" in result.stderr
