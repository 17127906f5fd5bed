"""The Python client with pictures and text."""

import io

import numpy as np
import onnxserve_client as api
import pandas as pd
import pytest
from pytest import approx

from support.colour_models import colour_scores, mood_scores, picture
from support.folders import write

pytestmark = pytest.mark.full

RED, BLUE = picture("red"), picture("blue", "BMP")  # The BMP ends in a zero byte.


@pytest.fixture
def run_task(open_url, tasks):
    return open_url(f"http://{tasks.http_address}").run_task


def scores_of(labels):
    return approx({each["label"]: each["score"] for each in labels}, abs=1e-5)


def test_one_answer_for_one_text_and_a_list_for_a_list(run_task):
    assert mood_scores("a b") == scores_of(run_task("moods", "a b"))
    assert mood_scores("a", "b") == scores_of(run_task("moods", {"text": "a", "text_pair": "b"}))
    for texts in (["a", "b"], np.array(["a", "b"]), pd.Series(["a", "b"]), iter("ab")):
        assert list(map(mood_scores, "ab")) == list(map(scores_of, run_task("moods", texts)))
    assert [mood_scores("a", "b")] == list(map(scores_of, run_task("moods", [("a", "b")])))
    assert len(run_task("moods", "a", top_k=np.int64(2), version=1)) == 2
    assert [each["entity_group"] for each in run_task("names", "a c b")] == ["PER", "LOC"]
    assert (run_task("names", "c"), run_task("names", ["c"])) == ([], [[]])


def test_a_picture_is_bytes_a_path_or_an_open_file(run_task, tmp_path):
    path = write(tmp_path / 'é "red".png', RED)
    with path.open("rb") as file:
        for each in (RED, bytearray(RED), path, file, io.BytesIO(RED)):
            assert colour_scores("red") == scores_of(run_task("colours", each))
    answers = run_task("colours", [BLUE, path], top_k=1)
    assert [[each["label"] for each in labels] for labels in answers] == [["blue"], ["red"]]
    assert run_task("tints", [path]) == [run_task("tints", path)] == [approx([1, 0, 0])]
    assert (run_task("boxes", BLUE), run_task("boxes", [BLUE])) == ([], [[]])


def test_a_string_is_no_path_and_a_path_no_text(run_task, tmp_path):
    with pytest.raises(api.InvalidInput):
        run_task("colours", str(write(tmp_path / "red.png", RED)))
    text = write(tmp_path / "a.txt", "a")
    for each in (text, [text, text], b'{"inputs": "a"}'):
        with pytest.raises(api.InvalidInput, match="text"):
            run_task("moods", each)
    with text.open() as file, pytest.raises(TypeError, match="open as text"):
        run_task("moods", file)


def test_refusals_name_their_cause(run_task, tmp_path):
    with pytest.raises(api.InvalidInput, match=r"cut\.png"):
        run_task("colours", [RED, write(tmp_path / "cut.png", RED[:50])])
    with pytest.raises(api.InvalidInput, match="'topk'"):
        run_task("colours", RED, topk=1)
    with pytest.raises(api.NotFound):
        run_task("colours", RED, version=2)
    for unclear, words in [
        (("a", "b"), "for a pair"),
        ([RED, "red.png"], "Path"),
        (np.zeros((8, 8, 3)), "predict"),
        ({"a", "b"}, "a set"),
        (pd.DataFrame({"text": ["a"]}), "a DataFrame"),
    ]:
        with pytest.raises(TypeError, match=words):
            run_task("moods", unclear)


def test_over_grpc_it_says_what_to_do(open_url, tasks):
    with pytest.raises(ValueError, match="http:// address"):
        open_url(f"grpc://{tasks.grpc_address}").run_task("moods", "a")


def test_predict_takes_a_pictures_bytes(connect, tasks):
    client = connect(tasks)
    assert client.predict("means", {"pixels": BLUE})["logits"] == approx(np.eye(3)[[2]])
    assert client.predict("means", {"pixels": [RED, BLUE]})["logits"] == approx(np.eye(3)[[0, 2]])
