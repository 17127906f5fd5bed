"""`onnxserve predict` with pictures, and with texts to classify."""

import base64
import csv
import io
import json
import os
import sys

import numpy as np
import pytest
from pytest import approx

from onnxserve.cli.remote import Remote
from support.colour_models import MOODS, colour_scores, mood_scores, picture
from support.folders import write

RED = picture("red")


def rows_of(printed):
    return list(csv.DictReader(io.StringIO(printed), quoting=csv.QUOTE_NONNUMERIC))


def scores_of(labels):
    return {each["label"]: each["score"] for each in labels}


def near(scores):
    return approx(scores, abs=1e-5)


@pytest.fixture
def photos(predict, tmp_path):
    """Sends a folder of the files that it is given."""

    def call(model, files, *flags):
        for name, content in files.items():
            write(tmp_path / "photos" / name, content)
        return predict(model, None, *flags, name="photos")

    return call


def test_a_folder_is_sent_in_order_and_what_is_skipped_is_said(photos, tmp_path):
    os.mkfifo(write(tmp_path / "photos/notes.txt", "").with_name("pipe.png"))
    (tmp_path / "photos/circle").symlink_to(".")
    files = {
        "z.JPG": picture("blue", "JPEG"),
        "sub/deep/é.webp": picture("green", "WEBP"),
        "sub.png": RED,
        "B.Tiff": picture("green", "TIFF"),
        os.fsdecode(b"\xff.gif"): picture("blue", "GIF"),
        **dict.fromkeys(["._z.JPG", ".cache/a.png", "phone.HEIC"], b"other"),
    }
    printed, notes = photos("colours", files)
    assert [(row["file"], row["label"]) for row in rows_of(printed)] == [
        ("photos/B.Tiff", "green"),
        ("photos/sub/deep/é.webp", "green"),
        ("photos/sub.png", "red"),
        ("photos/z.JPG", "blue"),
        ("photos/\\xff.gif", "blue"),
    ]
    assert "2 hidden items: 'photos/._z.JPG', 'photos/.cache'" in notes
    assert "1 link to a folder: 'photos/circle'" in notes
    assert "2 files of another kind: 'photos/notes.txt', 'photos/pipe.png'" in notes
    assert "TIFF first: 'photos/phone.HEIC'" in notes


def test_many_pictures_keep_their_names_under_a_servers_limit(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    colours = ["red", "green", "blue", "green"] * 4 + ["blue"]
    files = {f"{at:02}.bmp": picture(each, "BMP", (40, 40)) for at, each in enumerate(colours)}
    assert "17/17" in photos("colours", files, "-o", "out.json")[1]
    saved = json.loads((tmp_path / "out.json").read_text())
    assert [each["file"] for each in saved] == [f"photos/{name}" for name in files]
    for each, colour in zip(saved, colours, strict=True):
        assert scores_of(each["labels"]) == near(colour_scores(colour))


def test_named_pictures_go_in_the_order_given_and_no_name_is_a_formula(predict, tmp_path):
    write(tmp_path / ".a.png", picture("blue"))
    first, second = rows_of(predict("colours:1", RED, ".a.png", "--top-k=2", name="=b.png")[0])
    best, next_best, _ = colour_scores("red").values()
    expected = {"file": "'=b.png", "label": "red", "score": best}
    assert first == near(expected | {"label_2": "green", "score_2": next_best})
    assert (second["file"], second["label"]) == (".a.png", "blue")


def test_each_object_gets_a_row_and_so_does_a_picture_with_none(photos):
    files = {"both.png": picture((255, 102, 0)), "none.png": picture("blue")}
    printed, _ = photos("boxes", files)
    assert printed.startswith('"file","label","score","xmin","ymin","xmax","ymax"\n')
    assert [list(row.values()) for row in rows_of(printed)] == [
        near(["photos/both.png", "red", 1, 0, 0, 8, 8]),
        near(["photos/both.png", "green", 0.4, 8, 4, 16, 16]),
        ["photos/none.png", *[""] * 6],
    ]
    printed, _ = photos("boxes", {}, "--threshold=0.5")
    assert [row["label"] for row in rows_of(printed)] == ["red", ""]


@pytest.mark.parametrize(("model", "output"), [("tints", "embedding"), ("means", "logits")])
def test_vectors_and_the_outputs_of_a_model_with_no_task(photos, tmp_path, model, output):
    printed, _ = photos(model, {"a.png": picture("blue"), "b.png": RED})
    numbers = {f"{output}.{at}": float(at == 2) for at in range(3)}
    assert rows_of(printed)[0] == near({"file": "photos/a.png"} | numbers)
    assert "holds no names" in photos(model, {}, "-o", "out.npy")[1]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), [[0, 0, 1], [1, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("model", ["colours", "means"])
@pytest.mark.parametrize("bad", [b"", RED[:50], b'{"error": "gone"}', bytes(30_000)], ids=len)
def test_one_bad_picture_is_named_and_costs_no_earlier_result(photos, tmp_path, model, bad):
    earlier = write(tmp_path / "out.csv", "earlier")
    files = {f"{at}.png": bad if at == 5 else RED for at in range(10)}
    assert "onnxserve: photos/5.png was refused: " in photos(model, files, "-o", "out.csv")[1]
    assert earlier.read_text() == "earlier"


@pytest.mark.parametrize(
    ("model", "name", "flags", "words"),
    [
        ("moods", "a.png", "", "model 'moods' cannot take pictures"),
        ("colours", "a.heic", "", "found no JPEG"),
        ("colours", "a.png", "b.png", "b.png: No such file"),
        ("colours", "a.png", "--keep=id", "--keep is for tables"),
        ("colours", "a.png", "--threshold=0.5", "takes no 'threshold'"),
        ("boxes", "a.png", "--threshold=50", "a number from 0 to 1"),
        ("colours", "a.png", "--parameter=colour=1", "a parameter was refused"),
        ("colours", "a.png", "--parameter=top_k", "must be NAME=VALUE"),
        ("colours", "a.png", "--parameter=top_k=1 --top-k=2", "set already"),
        ("colours", "a.png", "-o out.npy", "save as .csv or .json"),
        ("means", "a.png", "--top-k=1", "would do nothing"),
        ("moods", "a.csv", "a.csv", "only pictures"),
        ("moods", "a.csv", "--parameter=function_to_apply=max", "a parameter was refused"),
        ("scorer", "a.csv", "--parameter=top_n=1", "takes no 'top_n'"),
        ("echo", "a.csv", "--top-k=1", "would do nothing"),
    ],
)
def test_what_cannot_be_meant_is_refused(predict, model, name, flags, words):
    content = "text\na\n" if name == "a.csv" else RED
    assert words in predict(model, content, *flags.split(), name=name)[1]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("untokenized", "no text: it has no tokenizer.json"),
        ("colours", "name them or their folder"),
    ],
)
def test_a_table_of_texts_is_told_why_the_model_takes_none(predict, model, words):
    assert predict(model, "text\na.png\n")[0] is None
    assert words in predict.notes_before_failure


@pytest.mark.parametrize(("model", "name"), [("colours", "a.png"), ("moods", "a.txt")])
def test_a_task_holds_to_the_fingerprint(predict, monkeypatch, model, name):
    get_json = Remote.get_json
    monkeypatch.setattr(Remote, "get_json", lambda *a: get_json(*a) | {"fingerprint": "other"})
    assert "expects 'other'" in predict(model, RED if name == "a.png" else "a", name=name)[1]


def test_texts_get_their_best_label_and_a_column_for_each(predict):
    texts = ["a b", "c", "d d a"] * 30
    content = "ID;Review\n" + "".join(f"{at};{text}\n" for at, text in enumerate(texts))
    rows = rows_of(predict("moods", content, "--column=review", "--keep=id")[0])
    assert list(rows[0]) == ["ID", "label", "score", *(f"scores.{mood}" for mood in MOODS)]
    for at, (row, text) in enumerate(zip(rows, texts, strict=True)):
        scores = mood_scores(text)
        label, score = next(iter(scores.items()))
        columns = {f"scores.{mood}": each for mood, each in scores.items()}
        assert row == near({"ID": str(at), "label": label, "score": score} | columns)


def test_a_kept_label_stands_beside_the_models(predict):
    printed, notes = predict("moods", "text,label\na,glad\n,sad\n", "--keep=label", "--top-k=1")
    label, score = next(iter(mood_scores("a").items()))
    expected = {"label": "glad", "predicted_label": label, "predicted_score": score}
    assert rows_of(printed)[0] == near(expected)
    assert "row 3, column 1 ('text') is empty" in notes


@pytest.mark.parametrize(
    ("content", "flags", "texts"),
    [
        ("text_pair,text\nb,a\n", "", "ab"),
        ("Premise,Hypothesis\na,b\n", "", "ab"),
        ("x,y\nb,a\n", "--column=y --column=x", "ab"),
        ("x,y\nb,a\n", "--column=text=y --column=text_pair=x", "ab"),
        ("text_pair,text\n,a\n", "", "a"),
        ("premise,hypothesis\na,b\n", "--column=premise", "a"),
        ("premise,hypothesis\na,b\n", "--column=hypothesis", "b"),
    ],
)
def test_pairs(predict, tmp_path, content, flags, texts):
    predict("moods", content, *flags.split(), "-o", "out.json")
    (saved,) = json.loads((tmp_path / "out.json").read_text())
    assert scores_of(saved["labels"]) == near(mood_scores(*texts))


def test_entities_name_their_row_and_their_place_in_the_cell(predict):
    rows = rows_of(predict("names", "id,text\n1,c\n2,  a c b\n", "--keep=text")[0])
    assert [(row["row"], row["label"]) for row in rows] == [(2, ""), (3, "PER"), (3, "LOC")]
    assert [(row["start"], row["end"]) for row in rows[1:]] == [(2, 3), (6, 7)]
    assert rows[1]["text"] == "  a c b"
    printed, _ = predict("names", None, "--parameter=aggregation_strategy=none")
    assert [row["label"] for row in rows_of(printed)] == ["", "B-PER", "B-LOC"]


def test_a_long_text_is_named_cut_or_read_in_windows(predict):
    error = predict("names", "text\nc\na" + " c" * 20 + " b\n")[1]
    assert "row 3, column 1" in error
    assert "add --truncate, or `--parameter stride=" in error
    for flag, labels in [("--truncate", ["PER"]), ("--parameter=stride=2", ["PER", "LOC"])]:
        assert [row["label"] for row in rows_of(predict("names", None, flag)[0])[1:]] == labels


def test_an_embedding_takes_parameters(predict):
    (row,) = rows_of(predict("words", "text\na\n", "--parameter=dimensions=2")[0])
    assert list(row) == ["embedding.0", "embedding.1"]


@pytest.mark.parametrize(
    "content", ["2,4,3\n", "a,b,c\n2,4,3\n", ",0,1,2\n0,2,4,3\n", "x,y\n4,5\n"]
)
def test_a_table_of_token_ids_goes_to_the_graph(predict, content):
    printed, notes = predict("ids", content)
    assert rows_of(printed) == [{"logits.0": 9, "logits.1": 0}]
    assert "sent as token ids" in notes


@pytest.mark.parametrize(
    ("content", "flags"),
    [("text\n5\n", ""), ("no,text\n1,a\n", ""), ("review\n5\na\n", "--column=review")],
)
def test_a_text_may_be_a_number(predict, content, flags):
    assert rows_of(predict("ids", content, *flags.split())[0])[0]["label"] == "long"


@pytest.mark.parametrize(
    "document",
    [[[2, 4, 3]], [["2", "4", "3"]], {"input_ids": [[2, 4, 3]]}, {"inputs": [[2, 4, 3]]}],
)
def test_json_of_token_ids_goes_to_the_graph(predict, document):
    (outputs,) = json.loads(predict("ids", json.dumps(document), name="in.json")[0]).values()
    assert outputs == [[9, 0]]


def test_json_of_texts_or_base64_goes_to_the_task(predict):
    for document in (["a b"], {"inputs": "a b", "parameters": {"top_k": 6}}, {"text": "a b"}):
        (labels,) = json.loads(predict("moods", json.dumps(document), name="in.json")[0])
        assert scores_of(labels) == near(mood_scores("a b"))
    document = {"inputs": base64.b64encode(RED).decode()}
    labels = json.loads(predict("colours", json.dumps(document), name="in.json")[0])
    assert scores_of(labels) == near(colour_scores("red"))
