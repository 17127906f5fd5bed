"""Text and token classification, through Hugging Face's own client."""

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from support.metrics import metric
from support.text_models import TABLE, ids_of


def client_of(server, model):
    return InferenceClient(f"{server.url}/models/{model}", token="none")


def post(server, model, inputs, **parameters):
    return server.http.post(f"/models/{model}", json={"inputs": inputs, "parameters": parameters})


def logits_of(text, second=""):
    return TABLE[ids_of(text)].sum(axis=0) + 2 * TABLE[ids_of(second)[1:]].sum(axis=0) * bool(
        second
    )


def assert_ranked(found, scores):
    order = np.argsort(-scores)[: len(found)]
    assert [each["label"] for each in found] == ["uvwxyz"[at] for at in order]
    np.testing.assert_allclose([each["score"] for each in found], scores[order], rtol=1e-4)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def test_one_label_or_several(tasks):
    logits = logits_of("a b")
    found = client_of(tasks, "sentiment").text_classification("a b")
    assert len(found) == 6
    assert_ranked(found, softmax(logits))
    found = client_of(tasks, "topics").text_classification("a b", top_k=2)
    assert len(found) == 2
    assert_ranked(found, 1 / (1 + np.exp(-logits)))
    assert_ranked(
        client_of(tasks, "topics").text_classification("a b", function_to_apply="none"), logits
    )
    assert metric(tasks.http, "onnxserve_requests_total", model="topics", dialect="task") == 2


def test_lists_and_pairs(tasks):
    given = ["d", {"text": "a", "text_pair": "b c"}, ["c", "d"], "a a a"]
    found = post(tasks, "sentiment/versions/1", given).json()
    for each, texts in zip(found, [["d"], ["a", "b c"], ["c", "d"], ["a a a"]], strict=True):
        assert_ranked(each, softmax(logits_of(*texts)))
    assert post(tasks, "sentiment", given[1]).json() == found[1:2]


def test_other_ways_to_send_a_text(tasks):
    expected, path = post(tasks, "sentiment", "a b", top_k=1).json(), "/models/sentiment"
    plain = {"content-type": "text/plain"}
    assert tasks.http.post(f"{path}?top_k=1", content="a b", headers=plain).json() == expected
    for text in ('"a" b', "[a] b", "{a} b"):
        reply = tasks.http.post(path, content=text, headers=plain)
        assert (reply.status_code, reply.json()) == (200, post(tasks, "sentiment", text).json())
    labelled_text = '{"inputs": "a b", "top_k": 1}'  # As `fetch` sends it.
    assert tasks.http.post(path, content=labelled_text, headers=plain).json() == expected
    form = {"inputs": (None, "a b"), "top_k": (None, "1")}
    assert tasks.http.post(path, files=form).json() == expected
    body = {"inputs": "a b", "top_k": 1, "options": {"wait_for_model": True}}
    assert tasks.http.post(path, json=body).json() == expected


def test_uploaded_files_are_not_taken_for_texts(tasks):
    files = [("inputs", (name, b"a b")) for name in ("one.txt", "two.txt")]
    reply = tasks.http.post("/models/sentiment", files=files)
    assert reply.status_code == 400
    assert reply.json()["error"].endswith("as a text/plain body; the upload has 2 files")


def test_a_long_text_is_cut_only_when_that_is_asked_for(tasks):
    assert "has 22 tokens" in post(tasks, "sentiment", "a " * 20).json()["error"]
    (found,) = post(tasks, "sentiment", "a " * 20, truncation=True).json()
    assert_ranked(found, softmax(logits_of("a " * 14)))
    (found,) = post(tasks, "sentiment", "a b c", truncation=True, max_length=4).json()
    assert_ranked(found, softmax(logits_of("a b")))


def chance(logit):
    return np.exp(logit) / (np.exp(logit) + 3)


TEXT = "😀 Ann Leeds in Rome."
ROME = ("LOC", "Rome", 15, 19, chance(2))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (
            None,
            [
                ("PER", "Ann Lee", 2, 9, (chance(3) + chance(4)) / 2),
                ("LOC", "##ds", 9, 11, chance(5)),
                ROME,
            ],
        ),
        ("first", [("PER", "Ann Leeds", 2, 11, (chance(3) + chance(4)) / 2), ROME]),
        ("max", [("PER", "Ann", 2, 5, chance(3)), ("LOC", "Leeds", 6, 11, chance(5)), ROME]),
        (
            "average",
            [
                ("PER", "Ann", 2, 5, chance(3)),
                ("LOC", "Leeds", 6, 11, (chance(5) + (1 - chance(4)) / 3) / 2),
                ROME,
            ],
        ),
    ],
)
def test_entities(tasks, strategy, expected):
    found = client_of(tasks, "entities").token_classification(TEXT, aggregation_strategy=strategy)
    assert [(it.entity_group, it.word, it.start, it.end) for it in found] == [
        it[:4] for it in expected
    ]
    np.testing.assert_allclose([it.score for it in found], [it[4] for it in expected], rtol=1e-5)


def test_tokens_that_are_not_grouped(tasks):
    found = post(
        tasks, "entities", [TEXT, ""], aggregation_strategy="none", ignore_labels=["B-LOC"]
    )
    tokens, none = found.json()
    assert [(each["entity"], each["word"], each["index"]) for each in tokens] == [
        *(("O", "😀", 1), ("B-PER", "Ann", 2), ("I-PER", "Lee", 3), ("O", "in", 5), ("O", ".", 7))
    ]
    assert none == []


def test_a_long_text_is_read_in_windows(tasks):
    text = "Ann Lee in Rome. " * 9
    assert '"stride"' in post(tasks, "entities", text).json()["error"]
    found = client_of(tasks, "entities").token_classification(text, stride=3)
    assert [text[each.start : each.end] for each in found] == ["Ann Lee", "Rome"] * 9
    cut = post(tasks, "entities", text, truncate=True, truncation_side="left").json()
    assert (len(cut), cut[-1]["end"]) == (6, len(text) - 2)


@pytest.mark.parametrize(
    ("model", "body", "words"),
    [
        ("sentiment", '{"input": "a"}', "inputs is missing"),
        ("sentiment", '{"inputs": []}', "inputs is empty"),
        ("sentiment", '{"inputs": ["a", 1]}', "inputs[1] is 1"),
        ("sentiment", '{"inputs": [["a", "b", "c"]]}', "inputs[0] is a list"),
        ("sentiment", '{"inputs": "a", "parameters": {"topk": 1}}', "'topk'"),
        ("sentiment", '{"inputs": "a", "parameters": {"top_k": 0}}', "top_k is 0"),
        ("sentiment?top_k=2", '{"inputs": "a", "top_k": 1}', "'top_k' is given twice"),
        ("sentiment", '["a"]', "must be an object"),
        ("sentiment", "\xff\xd8", "takes text"),
        ("entities", '{"inputs": "in", "stride": 13}', "share at most 12"),
        ("entities", '{"inputs": "in", "aggregation_strategy": "best"}', "'simple'"),
    ],
)
def test_refusals(tasks, model, body, words):
    reply = tasks.http.post(f"/models/{model}", content=body.encode("latin-1"))
    assert (reply.status_code, words in reply.json()["error"]) == (400, True), reply.text


def test_a_classifier_gives_no_embeddings(tasks):
    reply = tasks.http.post("/v1/embeddings", json={"model": "sentiment", "input": "a"})
    assert "classifies texts; use /models/sentiment" in reply.json()["error"]["message"]
