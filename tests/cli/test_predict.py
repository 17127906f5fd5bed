"""`onnxserve predict`, run in this process against a real server."""

import csv
import io
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from onnxserve.cli.remote import Remote
from support import exports, text_models
from support.folders import ADMIN, put_model, write
from support.reference import run_directly
from support.server import wait_until
from support.stubs import pb
from support.traffic import WIDTH, fill_of

CLEAN = "age,city,monthly spend ($)\n31,Oslo,10.5\n,Lima,1234.25\n52,Pune,0.125\n"
SAVED = {
    "semicolons": "age;city;monthly spend ($)\r\n"
    "31;Oslo;10,5\r\n;Lima;1.234,25\r\n52;Pune;0,125\r\n",
    "bom, title and gaps": "\ufeffCustomers 2024,,\n,,\n" + CLEAN.replace("\n52", "\n\n,,\n52"),
    "case, order and extras": "ID,CITY,Monthly Spend ($),Age\n"
    "1,Oslo,10.5,31\n2,Lima,1234.25,\n3,Pune,.125,52",
    "quoted commas": "Age,town,monthly_spend____\n"
    '31,Oslo,"10,5"\nNA,Lima,"1 234,25"\n52,Pune,"0,125"\n',
    "spaces": CLEAN.replace(",", " , "),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "carriage returns": "Café\r" + CLEAN.replace("\n", "\r"),
    "semicolons and spaces": CLEAN.replace(",", "; ").replace(".", ","),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "commas in a text": "note\tage\tcity\tmonthly spend ($)\n"
    "a, b, c, d, e\t31\tOslo\t10.5\na, b, c, d, e\t\tLima\t1234.25\n"
    "a, b, c, d, e\t52\tPune\t.125\n",
}


def table(text):
    return list(csv.reader(io.StringIO(text)))


def test_a_clean_file_gets_what_onnxruntime_gives(predict):
    header, *rows = table(predict("churn", CLEAN)[0])
    inputs = {
        "age": np.float32([[31], [np.nan], [52]]),
        "city": np.array([["Oslo"], ["Lima"], ["Pune"]], object),
        "monthly_spend____": np.float32([[10.5], [1234.25], [0.125]]),
    }
    labels, scores = run_directly(exports.mixed_columns(), inputs).values()
    assert header == ["output_label", "output_probability.leaves", "output_probability.stays"]
    assert [row[0] for row in rows] == labels.tolist()
    assert np.float32([row[2] for row in rows]).tolist() == [each["stays"] for each in scores]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_spreadsheets_save_it_gives_the_same(predict, name):
    assert predict("churn", SAVED[name])[0] == predict("churn", CLEAN)[0]


def test_features_go_by_name(predict):
    printed, _ = predict(
        "iris", "Petal.Width;Petal.Length;SEPAL WIDTH;sepal_length\n0,2;1,4;3,5;5,1"
    )
    assert table(printed)[1][0] == "setosa"


@pytest.mark.parametrize(
    "content",
    [
        "1,2,3.5",
        "a;b;c\n1;2;3,5",
        "Title\n\na,b,c\n1,2,3.5,,",
        ",0,1,2\n0,1,2,3.5",
    ],
)
def test_columns_without_names_go_in_order(predict, content):
    printed, notes = predict("sums", content)
    assert table(printed) == [["y.0", "y.1", "y.2"], ["6.5"] * 3] and "in order" in notes


@pytest.mark.parametrize(
    ("model", "content", "words"),
    [
        ("churn", CLEAN.replace("52", "old"), "row 4, column 1 ('age') is 'old'"),
        ("churn", CLEAN.replace("10.5", "10,5"), "row 2, column 4 is '5'"),
        ("churn", CLEAN.replace("Pune", "Rome"), "row 4, column 2 ('city') is 'Rome', which was"),
        ("churn", CLEAN.replace("Oslo", ""), "row 2, column 2 ('city') is empty, which was"),
        ("churn", "age,city,monthly spend ($)\n1,Rome,2", "row 2, column 2 ('city') is 'Rome'"),
        ("words", "text\n" + "a " * 15, "row 2, column 1 ('text') is 'a a"),
        ("words", "id,review\n1,a\n2,b", "--column"),
        ("scorer", "a,b\nc,d", "'query', 'document'"),
        ("echo", b"text\n\x81", "--encoding"),
        ("churn", CLEAN.replace("age", "years"), "no column 'age'"),
        ("churn", CLEAN.replace("Lima", '"Lima'), "row 3 has a stray or unclosed quote"),
        ("churn", "Age,AGE,city,monthly spend ($)\n1,2,Oslo,3", "not clear which column"),
        ("churn", "age;city;monthly spend ($)\n31;Oslo;1.234", "--decimal"),
        ("iris", "5.1,3.5,1.4,0.2", "no row names the model's columns"),
        ("sums", "1,2\n", "has 2 columns"),
        ("sums", "1,2,1e39", "too large for float32"),
        ("sums", "", "is empty"),
        ("sums", ",a,b\n0,2,3", "has 2 columns"),
        ("sums", "a,b,c\n?,?,?\n1,2,3", "row 2, column 1 ('a') is '?'"),
        ("sums", "a;b;c\n1,5;3.125;1\n2,5;4.750;1", "--decimal"),
        ("single", "no,price\n1,50\n2,75", "has 2 columns"),
        ("single", "1,50\n2,75", "has 2 columns"),
        ("single", "price\n12 kg\n13", "row 2, column 1 ('price')"),
        ("echo", "review,label\ngood,1\nbad,0", "--column"),
        ("echo", "id,body\n1,hello\n2,Text\n3,bye", "--column"),
        ("whole", "x\n1.23457E+11", "rounded"),
        ("whole", "x\n1.5", "row 2, column 1 ('x') is '1.5'; expected a whole number"),
        ("arithmetic", "a,b\n1,2", "`features`"),
        ("nothing", "1", "404"),
        ("echo", "Title\nid,Review,stars\n1,Good,3\n2,Bad,1", "row 2 has 3 columns"),
        ("models/sums.onnx", "1", "such as 'sums'"),
        ("churn", "Ref;age;city;monthly spend ($)\n1.1;31;Oslo;37.327", "--decimal"),
        ("churn", "age\tcity\tmonthly spend ($)\n31\tOslo\t37.327", "--decimal"),
        ("churn", "age,city,monthly spend ($),\n31,Oslo,37,327", "row 2, column 4 is '327'"),
        ("sums", "$1.5,$2,$3\n1,2,3", "row 1, column 1 is '$1.5'"),
        ("single", "12 kg\n13", "row 1, column 1 is '12 kg'"),
        ("margins", "Margin\n1", "no column 'Margin__'"),
        ("words", "text\n" + "a " * 15, "the text has 17 tokens"),
        ("words", "text\n" + "a " * 15, "add --truncate"),
    ],
)
def test_a_fault_names_its_place_and_costs_no_earlier_result(
    predict, tmp_path, model, content, words
):
    earlier = write(tmp_path / "out.csv", "earlier")
    assert words in predict(model, content, "-o", "out.csv")[1]
    assert earlier.read_text() == "earlier"


@pytest.mark.parametrize(
    ("model", "content", "rows", "note"),
    [
        ("single", "price\n1,5\n2,5", [["1.5"], ["2.5"]], "in order"),
        ("any", "1,5;2,5\n3,5;4", [["1.5", "2.5"], ["3.5", "4.0"]], "in order"),
        ("any", "Report,2026,\nx,y,z\n1,2,3", [["1.0", "2.0", "3.0"]], "from row 3"),
        ("echo", "Text\n\nid,text\n1,hello", [["hello"]], "row 3 is the header"),
        ("any", "a,b\n1,2\n,", [["1.0", "2.0"]], ""),
        ("any", "a,b\n1,2\n,\n3,4", [["1.0", "2.0"], ["3.0", "4.0"]], "row 3 is empty"),
        ("echo", "text\n" + "a\n" * 60 + "b, c", [["a"]] * 60 + [["b, c"]], ""),
        ("echo", "text\nZu\u0308rich", [["Zu\u0308rich"]], "loose accents"),
        ("margins", "margin %,Margin\n1,5", [["4.0"]], ""),
        ("echo", "Title\nid,text\n1,a\n2,b", [["a"], ["b"]], "row 2 is the header"),
        ("single", "x\n-inf", [["-Infinity"]], ""),
    ],
)
def test_tables_with_little_to_go_by(predict, model, content, rows, note):
    printed, notes = predict(model, content)
    assert note in notes
    assert table(printed)[1:] == rows


def test_columns_are_picked_and_kept_by_name(predict, tmp_path):
    content = "Id;b;a;Note\n-7;1;5;=é"
    flags = ("--column=a", "--column=B", "--keep=id", "--keep=note")
    renames = ("--column=margin=a", "--column=Margin %=B")
    assert table(predict("margins", content, *renames, *flags[2:])[0]) == [
        ["Id", "Note", "y"],
        ["-7", "'=é", "4.0"],
    ]
    predict("any", content, *flags, "-o", "out.json")
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved == [{"Id": "-7", "Note": "=é", "x": [5, 1]}]
    predict("any", content, *flags, "-o", "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith('\ufeff"Id"')
    predict("any", content, *flags[:2], "-o", "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith('"x.0"')
    assert table(predict("echo", "review\ngood", "--column=review", name="in.txt")[0])[1:] == [
        ["good"]
    ]
    assert "takes 3" in predict("sums", content, *flags)[1]
    assert "'Margin', 'Margin__'" in predict("margins", content, "--column=a")[1]
    assert "must name one column" in predict("any", content, *flags, "--keep=name")[1]


@pytest.mark.parametrize("version", ["2", "1"])
def test_a_model_that_changes_between_chunks_is_noticed(
    predict, table_server, monkeypatch, version
):
    name, post = f"changing{version}", Remote.post

    def serve(number, fill):
        put_model(table_server.folder / name / number / "model.onnx", fill)
        table_server.http.post(f"/v2/repository/models/{name}/load", headers=ADMIN)
        wait_until(lambda: fill_of(table_server, name) == fill)

    serve("1", 1)

    def post_then_update(*arguments):
        reply = post(*arguments)
        if fill_of(table_server, name) == 1:
            serve(version, 2)
        return reply

    monkeypatch.setattr(Remote, "post", post_then_update)
    content = ("1," * WIDTH + "\n") * 2
    assert "replaced or removed" in predict(name, content, "--chunk-rows=1", "-o", "out.csv")[1]
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("model", "content"), [("words", "text\na"), ("scorer", "query,text\na,b"), ("echo", "text\na")]
)
def test_every_route_holds_to_the_fingerprint(predict, monkeypatch, model, content):
    get_json = Remote.get_json
    assert len(table(predict(model, content)[0])) == 2
    monkeypatch.setattr(Remote, "get_json", lambda *a: get_json(*a) | {"fingerprint": "other"})
    assert "the request expects 'other'" in predict(model, content)[1]


def test_kept_columns_are_not_sent_in_order(predict):
    assert table(predict("sums", "a,id,b,c\n1,70,2,3", "--keep=id")[0])[1] == ["70", *["6.0"] * 3]
    assert "has 2 columns" in predict("sums", "id,a,b\n70,1,2", "--keep=id")[1]
    printed, _ = predict("echo", "Title\nid,review\n+47 123,good", "--keep=id", "--column=review")
    assert table(printed)[1:] == [["'+47 123", "good"]]


def test_keeping_what_is_to_be_scored_does_not_score_the_rest(predict):
    assert "say which" in predict("echo", "no,review\n1,good", "--keep=review")[1]
    assert "say which" in predict("sums", "Row ID,a,b,c\n7,1,2,3", "--keep=a")[1]
    assert table(predict("echo", "review\ngood, very", "--keep=review")[0])[1] == ["good, very"] * 2


def test_one_column_is_renamed_or_found_under_titles(predict):
    renamed = predict("churn", CLEAN.replace("age", "years"), "--column=age=Years")[0]
    assert renamed == predict("churn", CLEAN)[0]
    printed, _ = predict("echo", "Export,2026\nBy us\nReview\ngood", "--column=review")
    assert table(printed)[1:] == [["good"]]


def test_a_text_file_has_a_text_on_each_line(predict):
    lines = ['"Hello," she said.', "Well, then", "Yes, 1,000"]
    assert table(predict("echo", "\r\n".join(lines), name="in.txt")[0])[1:] == [[n] for n in lines]
    assert table(predict("echo", "id, text\n1, a", name="in.txt")[0])[1:] == [["a"]]
    assert table(predict("echo", 'text\n"a, b"', name="in.txt")[0])[1:] == [["a, b"]]
    titled = "All the reviews of last year\nid\ttext\n1\ta\n2\tb"
    assert table(predict("echo", titled, name="in.txt")[0])[1:] == [["a"], ["b"]]
    assert len(table(predict("echo", "One\nInput\nTwo", name="in.txt")[0])[1:]) == 3
    assert "has 2 columns" in predict("echo", "review,no\ngood,101", name="in.txt")[1]


def test_a_category_that_the_model_ignores_is_remarked_on(predict):
    printed, notes = predict("lenient", "x\na\nB")
    assert table(printed)[1:] == [["1.0", "0.0"], ["0.0", "0.0"]]
    assert (
        "row 3, column 1 ('x') is 'B', the column's first unknown; the model knows 'a', 'b'"
        in notes
    )


@pytest.mark.parametrize("model", ["coded", "published"])
def test_categories_are_sent_as_trained_whether_or_not_they_are_published(predict, model):
    def cities(*arguments):
        return np.float32(table(predict(model, *arguments)[0])[1:])[:, :4].tolist()

    pune, lima, oslo, missing = np.eye(4).tolist()
    assert cities("grade,city\n1, Lima \n2,\n") == [lima, missing]
    trained = "grade,city\n1,Lima\n1,Oslo \n1, Pune\n"
    assert "row 3 has spaces around 'Oslo '" in predict(model, trained)[1]
    assert "around ' Pune'" in predict(model, "grade,city\n1, Pune")[1]
    assert cities(trained, "--spaces=keep") == [lima, oslo, pune]
    assert cities(trained, "--spaces=strip") == [lima, [0] * 4, [0] * 4]


def test_another_code_page_is_named(predict):
    content = "text\nŁódź".encode("cp1250")
    assert table(predict("echo", content, "--encoding", "cp1250")[0])[1] == ["Łódź"]
    assert "--encoding" in predict("echo", content)[1]
    assert "not valid utf-8" in predict("echo", content, "--encoding", "utf-8")[1]
    assert table(predict("echo", "\ufefftext\né", "--encoding", "cp1250")[0])[1] == ["é"]
    assert "expected an encoding" in predict("echo", content, "--encoding", "base64")[1]


def test_a_text_model_embeds_a_column(predict, tmp_path):
    texts = ["a b", "c", "d d a"] * 30
    printed, _ = predict("words", "ID;Sentence\n" + "\n".join(f"1;{text}" for text in texts))
    header, *rows = table(printed)
    means = [text_models.TABLE[text_models.ids_of(text)].mean(axis=0) for text in texts]
    assert header == [f"embedding.{at}" for at in range(6)]
    np.testing.assert_allclose(np.float32(rows), list(map(text_models.unit, means)), atol=1e-6)
    predict("words", None, "-o", "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), np.float32(rows), strict=True)
    assert table(predict("words", "text\n" + "a " * 15, "--truncate")[0]) == table(
        predict("words", "text\n" + "a " * 14)[0]
    )


def test_a_reranker_scores_pairs_in_their_order(predict):
    printed, _ = predict("scorer", "document,query\na,query\nb,query\na,c")
    logits = np.float32([7, 8, 7])  # The document's id, and that of [SEP].
    scores = np.float32(table(printed)[1:]).ravel()
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), rtol=1e-6)


def test_a_large_file_keeps_its_order_and_its_digits(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    numbers = [2**62 + n for n in range(5000)]
    _, bar = predict("whole", "x\n" + "\n".join(map(str, numbers)), "-o", "out.json")
    assert [row["x"] for row in json.loads((tmp_path / "out.json").read_text())] == [
        [n] for n in numbers
    ]
    assert "5000/5000" in bar


def test_text_never_becomes_a_formula_and_a_signed_number_is_none(predict):
    formulas = ["=1+1", "+1+1", "-1-A1", "@a", "\t=1", "-cmd|a", "-1e1(2)"]
    plain = ["+4712345678", "-1", "-.5", "-1,5", "+1e-3", "-5%", "-", "a;=1", "one, two"]
    content = "id\n" + "\n".join(f'"{text}"' for text in formulas + plain)
    printed, notes = predict("echo", content, "--keep=id", "--column=id")
    assert table(printed)[1:] == [[f"'{text}"] * 2 for text in formulas] + [[t] * 2 for t in plain]
    assert '"a;=1"' in printed and "before 14 cells" in notes
    assert "apostrophe" not in predict("echo", "text\n-1")[1]


def test_arrays(predict, tmp_path):
    np.save(tmp_path / "one.npy", np.array([5.1, 3.5, 1.4, 0.2], ">f8"))
    printed, notes = predict("iris:1", None, name="one.npy")
    assert json.loads(printed)["species"] == ["setosa"] and "float64" in notes and "[1, 4]" in notes
    np.savez(tmp_path / "two.npz", a=np.float32([[1, 2, 3]]), b=np.float32([[2, 2, 2]]))
    predict("arithmetic", None, "-o", "out.npz", name="two.npz")
    assert np.load(tmp_path / "out.npz")["product"].tolist() == [[2, 4, 6]]
    np.savez(tmp_path / "own.npz", **{"Margin": [5, np.nan, np.inf], "Margin %": [1, 1, 1]})
    printed, _ = predict("margins", None, name="own.npz")
    assert json.loads(printed) == {"y": [[4], ["NaN"], ["Infinity"]]}
    np.save(tmp_path / "half.npy", [[1.5]])
    assert "[0][0] is 1.5, which is no int64" in predict("whole", None, name="half.npy")[1]
    np.save(tmp_path / "objects.npy", np.array([None]))
    assert "not safe to load" in predict("whole", None, name="objects.npy")[1]


@pytest.mark.parametrize(
    ("model", "array", "words"),
    [
        ("single", np.array([[2**24 + 1]]), "is 16777217, which is no float32"),
        ("whole", np.array([[2.0**63]]), "which is no int64"),
        ("single", np.array([[1e39]]), "which is no float32"),
        ("series", np.ones((3, 1), np.float32), "may be [1, 3, 1] or [3, 1, 1]"),
    ],
)
def test_an_array_that_would_change_is_refused(predict, tmp_path, model, array, words):
    np.save(tmp_path / "in.npy", array)
    assert words in predict(model, None, name="in.npy")[1]


def test_no_part_of_an_array_file_is_left_out(predict, tmp_path):
    with (tmp_path / "in.npy").open("wb") as file:
        np.save(file, [[1, 2]])
        file.flush()
        assert json.loads(predict("series", None, name="in.npy")[0]) == {"x": [[[1], [2]]]}
        np.save(file, [[3, 4]])
    assert "more after its first array" in predict("series", None, name="in.npy")[1]


def test_the_output_is_never_the_input_and_may_be_a_pipe(predict, tmp_path):
    source = write(tmp_path / "in.csv", "1,2,3")
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    for name in ("in.csv", "soft.csv", "hard.csv"):
        assert "would overwrite" in predict("sums", None, "-o", name)[1]
    assert source.read_text() == "1,2,3"
    assert table(predict("sums", None, "-o", "/dev/stdout")[0])[1] == ["6.0"] * 3


def test_a_workbook_is_told_apart(predict):
    assert "save it as CSV" in predict("sums", "", name="in.xlsx")[1]


def test_sigterm_leaves_nothing_beside_the_output(predict, tmp_path, monkeypatch):
    # Without a handler of predict's own, this one would let it go on.
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    post = Remote.post
    monkeypatch.setattr(Remote, "post", lambda *a: signal.raise_signal(signal.SIGTERM) or post(*a))
    try:
        assert predict("sums", "1,2,3", "-o", "out.csv")[1] == 128 + signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_bodies(predict, tmp_path):
    v2 = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}
    for body in ([[1, 2, 3]], {"x": [[1, 2, 3]]}, {"instances": [[1, 2, 3]]}, v2):
        assert (
            "[6.0,6.0,6.0]" in predict("sums", json.dumps(body).encode("utf-16"), name="in.JSON")[0]
        )
    tensor = pb.TensorProto(dims=[1, 3], data_type=1, float_data=[1, 2, 3], name="other")
    for message in (tensor, pb.PredictRequest(inputs={"x": tensor})):
        predict("sums", message.SerializeToString(), "-o", "out.pb", name="in.pb")
        reply = pb.PredictResponse.FromString((tmp_path / "out.pb").read_bytes())
        assert list(reply.outputs["y"].float_data) == [6, 6, 6]
        assert json.loads(predict("sums", None, name="in.pb")[0]) == {"y": [[6, 6, 6]]}
