"""CSV and pandas' frames get the answer that the same rows get as tensors, or are told why not."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import exports, zoo
from support.bodies import csv_text
from support.folders import NO_POLL, write
from support.reference import assert_same, open_session, run_directly
from support.refusals import checked, refused
from support.server import Server, wait_until

NEGATED = "g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"
MODELS = {
    "pipeline": exports.mixed_columns(),
    "regressor": exports.regressor(),
    "named": zoo.from_text(NEGATED),
    "nameless": zoo.from_text(NEGATED),
    "single": zoo.from_text("g (float[n] x) => (float[n] y) { y = Neg(x) }"),
    "text": zoo.from_text("g (string[n, 1] text) => (string[n, 1] y) { y = Identity(text) }"),
    "kinds": zoo.from_text(
        """g (float[n] f, double[n, 1] d, int64[n] i, bool[n] b, string[n, 1] s)
            => (float[n] f, double[n, 1] d, int64[n] i, bool[n] b, string[n, 1] s) {}"""
    ),
    "history": zoo.from_text("g (int64[n, k] seen) => (int64[n, k] y) { y = Neg(seen) }"),
    "namesake": zoo.from_text(
        "g (float[n] dataframe_split) => (float[n] y) { y = Neg(dataframe_split) }"
    ),
    **{name: zoo.MODELS[name] for name in ("vectorizer", "column_sums", "image")},
}
CONFIGS = {
    "pipeline": "aliases: {town: city}",
    "named": "features: [a, b, c]\ndefaults: {b: 7}",
    "kinds": "defaults: {s: none}",
}
MAX_VALUES = 1_000_000
CSV = "text/csv"
WITH_HEADER, WITHOUT_HEADER = "text/csv; header=present", "text/csv; header=absent"


@pytest.fixture(scope="module")
def payloads(tmp_path_factory):
    return tmp_path_factory.mktemp("payloads")


@pytest.fixture(scope="module")
def served(tmp_path_factory, payloads):
    folder = tmp_path_factory.mktemp("tables")
    for name, model in MODELS.items():
        zoo.save(model, folder / name / "1/model.onnx")
    for name, config in CONFIGS.items():
        write(folder / name / "config.yaml", config)
    write(folder / "named/release.yaml", "version_labels: {stable: 1}")
    flags = "--default-model=named", f"--max-request-values={MAX_VALUES}", NO_POLL
    with Server(folder, f"--payload-log={payloads}", *flags) as server:
        yield server
        assert server.errors() == ""


def post(server, model, body, content_type=CSV, accept="*/*"):
    """A dict goes as JSON, with NaN as Python writes it."""
    if type(body) is dict:
        body, content_type = json.dumps(body), "application/json"
    path = model if model.startswith("/") else f"/v1/models/{model}:predict"
    headers = {"content-type": content_type, "accept": accept}
    return checked(server.http.post(path, content=body, headers=headers))


def predictions(*arguments):
    return post(*arguments).json()["predictions"]


def split(data, columns=None, **more):
    return {"dataframe_split": {"data": data, "columns": columns, **more}}


WRITERS = {
    "to_dict split": lambda frame: {"dataframe_split": frame.to_dict(orient="split")},
    "to_dict records": lambda frame: {"dataframe_records": frame.to_dict(orient="records")},
    "to_json split": lambda frame: {"dataframe_split": json.loads(frame.to_json(orient="split"))},
    "to_json records": lambda frame: {
        "dataframe_records": json.loads(frame.to_json(orient="records"))
    },
    "to_csv": lambda frame: frame.to_csv(),
    "to_csv without index": lambda frame: frame.to_csv(index=False),
    "to_csv bare": lambda frame: frame.to_csv(index=False, header=False),
}
NAMED_WRITERS = [name for name in WRITERS if "bare" not in name]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_frame_gets_the_pipelines_answer(served, writer):
    frame = pd.DataFrame(
        {"age": [31, None], "city": ["Oslo", "Pune"], "monthly spend ($)": [12.5, 3]}, ["p", "q"]
    )
    inputs = {
        "age": np.float32([[31], [np.nan]]),
        "city": np.array([["Oslo"], ["Pune"]], object),
        "monthly_spend____": np.float32([[12.5], [3]]),
    }
    expected = run_directly(MODELS["pipeline"], inputs)
    if writer in NAMED_WRITERS:
        frame = frame[frame.columns[::-1]].rename(columns={"city": "town"})
    rows = predictions(served, "pipeline", WRITERS[writer](frame))
    assert [row["output_label"] for row in rows] == expected["output_label"].tolist()
    for row, scores in zip(rows, expected["output_probability"], strict=True):
        assert {k: np.float32(v) for k, v in row["output_probability"].items()} == scores


@pytest.mark.parametrize("row_count", [3, 15_000])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_frame_from_an_array_fills_a_matrix_in_order(served, writer, row_count):
    x = (np.random.default_rng(0).integers(0, 4000, (row_count, 4)) / 64).astype(np.float32)
    body = WRITERS[writer](pd.DataFrame(x.astype(float)))
    content_type = WITH_HEADER if writer in NAMED_WRITERS else CSV
    found = np.float32(predictions(served, "regressor", body, content_type))
    assert_same(found, run_directly(open_session(MODELS["regressor"]), {"X": x})["variable"])


@pytest.mark.parametrize("writer", NAMED_WRITERS)
def test_a_large_frame_keeps_its_columns_gaps_and_places(served, writer):
    numbers = np.arange(25_000.0)
    frame = pd.DataFrame({"c": numbers, "b": np.where(numbers % 999, 1, np.nan), "a": -numbers})
    found = predictions(served, "named", WRITERS[writer](frame))
    assert found == (-frame.fillna(7)[["a", "b", "c"]]).to_numpy().tolist()
    frame = frame.astype(object)
    frame.loc[24_000, "c"] = "x"
    with refused(400, "row 24002" if "csv" in writer else "[24000]", "column 'c' is the text 'x'"):
        post(served, "named", WRITERS[writer](frame))


ROWS = st.lists(
    st.tuples(
        st.floats(width=32, allow_nan=False),
        st.floats(allow_nan=False),
        st.integers(-(2**63), 2**63 - 1),
        st.booleans(),
        st.text(min_size=1) | st.sampled_from(["007", "NA", "null", "1e3", "s", " a", "a;b"]),
    ),
    min_size=1,
    max_size=4,
)


@settings(max_examples=60)
@given(rows=ROWS, order=st.permutations(range(5)), ending=st.sampled_from(["\r\n", "\n", "\r"]))
def test_any_table_is_read_as_its_instances_are(served, rows, order, ending):
    names = ["fdibs"[at] for at in order]
    shuffled = [[row[at] for at in order] for row in rows]
    records = [dict(zip(names, row, strict=True)) for row in shuffled]
    expected = post(served, "kinds", {"instances": records}).content
    dialect = {"lineterminator": ending, "quoting": csv.QUOTE_NONNUMERIC}
    for body in (
        split(shuffled, names),
        split(rows),
        {"dataframe_records": records},
        csv_text([names, *shuffled], **dialect),
        csv_text(rows),
    ):
        assert post(served, "kinds", body).content == expected

    reply = post(served, "kinds", {"instances": records}, "", CSV)
    written = list(csv.reader(io.StringIO(reply.text, newline="")))
    for (f, d, i, b, s), row in zip(written, rows, strict=True):
        assert (np.float32(f), float(d), int(i), b == "true") == row[:4]
        assert s in (row[4], f"'{row[4]}")


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("a,b,c\n1,2,3\n4,5,6\n", CSV),
        ("1,2,3\n4,5,6", CSV),
        ("\ufeff1,2,3\r\n4,5,6\r\n", CSV),
        ('\ufeff"C","A","B"\r\n"3","1","2"\r\n"6","4","5"\r\n', "Text/CSV; Charset=UTF-8"),
        ("\n\na, b, c\n\n1, 2, 3\n  \n+4, 5.0, .6e1\n\n", CSV),
        ("a,b,c,,\r1,2,3,,\r4,5,6,,\r", CSV),
        ("0,1,2\n1,2,3\n4,5,6", WITH_HEADER),
        ("a,b,c\n1,2,3\n4,5,6".encode("utf-16"), "text/csv; charset=utf-16"),
    ],
)
def test_a_table_as_people_save_it(served, body, content_type):
    assert predictions(served, "named", body, content_type) == [[-1, -2, -3], [-4, -5, -6]]


@pytest.mark.parametrize(
    ("model", "body", "content_type", "expected"),
    [
        ("named", "c,a\n3,1", CSV, [[-1, -7, -3]]),
        ("named", "1,,3\n1,N/A,3\n1,nan,3", CSV, [[-1, -7, -3]] * 3),
        ("named", "0,1,2", CSV, [[0, -1, -2]]),
        ("named", "0,1,2\n1,2,3", WITHOUT_HEADER, [[0, -1, -2], [-1, -2, -3]]),
        ("nameless", "length (cm),width,age\n1,2,3", CSV, [[-1, -2, -3]]),
        ("nameless", "z,y,x\n1,2,3", CSV, [[-1, -2, -3]]),
        ("nameless", split([[1, 2, 3]], ["p", "q", "r"]), "", [[-1, -2, -3]]),
        ("nameless", {"dataframe_records": [{"2": 3, "0": 1, "1": 2}]}, "", [[-1, -2, -3]]),
        ("single", "X\n1\n2\n\n", CSV, [-1, -2]),
        ("single", "height\n1", WITH_HEADER, [-1]),
        ("text", "text\n007\nNA\n a;b", CSV, [["007"], ["NA"], [" a;b"]]),
        ("text", "text\n1.0", WITHOUT_HEADER, [["text"], ["1.0"]]),
        ("text", "text\nZürich €".encode("cp1252"), f"{CSV};charset=windows-1252", [["Zürich €"]]),
        ("history", "1,2\n3,4", CSV, [[-1, -2], [-3, -4]]),
        ("history", "1,0\n3,4", CSV, [[-1, 0], [-3, -4]]),
        ("history", "seen\n1\n2", CSV, [[-1], [-2]]),
        ("history", split([[[1, 2]], [[3]]], ["seen"]), "", [[-1, -2], [-3]]),
        ("vectorizer", "c,a\n3,1", CSV, [[1, 0, 3]]),
        ("vectorizer", split([[3, 1]], ["c", "a"]), "", [[1, 0, 3]]),
        ("vectorizer", {"dataframe_records": [{"c": 3, "a": 1}]}, "", [[1, 0, 3]]),
        ("namesake", {"instances": [{"dataframe_split": 1}]}, "", [-1]),
        ("namesake", split([[1]], ["dataframe_split"]) | {"params": {}}, "", [-1]),
        ("kinds", split([[1, 2, 3.0, 1, np.nan]]) | {"output_filter": ["s"]}, "", [["none"]]),
    ],
)
def test_columns_reach_their_inputs(served, model, body, content_type, expected):
    assert predictions(served, model, body, content_type) == expected


def test_a_header_in_capitals_finds_the_inputs_that_skl2onnx_renamed(served):
    found = predictions(served, "pipeline", "MONTHLY SPEND ($),TOWN,AGE\n12.5,Oslo,31")
    assert found == predictions(served, "pipeline", "31,Oslo,12.5")


def test_an_input_called_dataframe_split_still_takes_the_column_form(served):
    assert post(served, "namesake", {"inputs": {"dataframe_split": [1]}}).json() == {
        "outputs": [-1]
    }


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        # A first row that could be a header or values.
        ("named", "0,1,2\n1,2,3", "row 1 ('0', '1', '2') could be a header"),
        ("nameless", "2,0,1\n1,2,3", "row 1 ('2', '0', '1') could be a header"),
        ("history", ",0,1\n0,2,3", "header=present"),
        ("text", "review\ngood", "header=absent"),
        ("text", "0\ngood", "header=absent"),
        ("single", "unknown\n1", "could be a header"),
        ("nameless", "?,?,?\n1,2,3", "could be a header"),
        ("nameless", "Flowers,,\n1,2,3", "a title"),
        ("pipeline", "years,place,spend\n1,Oslo,2", "the model's columns are 'age', 'city'"),
        ("nameless", "one,2,3\n1,2,3", "row 1, column 1 is the text 'one'; expected a number"),
        # The body's shape.
        ("named", "", "the table has no rows"),
        ("named", "a,b,c\n", "a header, in row 1, and no rows"),
        ("named", "Flowers\na,b,c\n1,2,3", "row 2 has 3 cells, but row 1 has 1; remove any title"),
        ("named", "a,b,c\n1,2,3\n\n4,5", "row 4 has 2 cells, but row 1 has 3"),
        ("named", "Saved: today,,\n1,2,3", "could be a header, a title"),
        ("named", "Saved: today,,,\n,a,b,c", "Remove any title above the table"),
        ("named", "1,2,3,\n4,5,6,", "any comma after its last column"),
        ("named", "a;b;c\n1,5;2;3", "row 1 has semicolons"),
        ("named", "1\t2\t3", "row 1 has tabs"),
        ("named", '"a";"b";"c"', "not semicolons or tabs"),
        ("pipeline", "31,5;Oslo;2,5", "row 1 has semicolons"),
        ("pipeline", "31, Oslo, 2", "a space after each comma"),
        ("named", "1,2,3\n,,\n", "row 2 has only empty cells"),
        ("single", "1\n\n2", "row 2 is empty"),
        ("named", "a,b,c,\n1,2,3,4", "row 2 has '4' in column 4, which has no name"),
        ("named", '1,2,3\n4,"5,6', "malformed CSV in row 2"),
        (
            "named",
            "1,2,34,5,6",
            "5 columns; the model's columns are 'a', 'b', 'c'. The body is one",
        ),
        ("named", "a,b,c\n1,2,3".encode("utf-16"), "not text in utf-8"),
        ("named", "a,b,c\n1,2,3".encode("utf-16-le"), "not text in utf-8"),
        ("image", "1,2,3", "input 'x' has shape [1, 3]"),
        # Columns and cells.
        ("named", "id,a,b,c\n0,1,2,3", "unknown column 'id'"),
        ("history", "Unnamed: 0,p,q\n0,1,2", "'Unnamed: 0' has the name that pandas gives"),
        ("history", split([[0, 1]], ["index", "p"]), "'index' has the name that pandas gives"),
        ("nameless", split([[1, 2, 3]], [2, 1, 0]), "in this order or in that of their numbers"),
        ("named", "a,b\n1,2", "no column for 'c'"),
        ("named", "a,A,c\n1,2,3", "the column 'A' twice"),
        ("named", "c,a\n1,2\n\n1_0,2", "row 4, column 'c' is the text '1_0'"),
        ("named", 'c,a\n"1,234",2', "row 2, column 'c' is the text '1,234'"),
        ("named", "c,a\n1,1e39", "row 2, column 'a' is 1e+39, too large for float32"),
        ("named", "c,a\n1,1e999", "row 2, column 'a' is 1e999, too large"),
        ("named", "c,a\n1,2\n,2", "row 3, column 'c' is missing, and the model has no answer"),
        ("named", "c,a\n1,instances[5]", "row 2, column 'a' is the text 'instances[5]'"),
        ("kinds", "1,2,3.5,true,a", "row 1, column 3 is 3.5; expected an integer"),
        ("kinds", "1,2,,true,a", "row 1, column 3 is missing; expected an integer"),
        ("kinds", f"1,2,{2**63},true,a", f"column 3 is {2**63}, outside int64"),
        ("kinds", "1,2,3,yes,a", "column 4 is the text 'yes'; expected true or false"),
        ("text", 'text\n""', "row 2, column 'text' is missing"),
        # Frames.
        ("named", split([[1, 2], [1, "2"]], ["c", "a"]), "data[1], column 'a' is the text '2'"),
        ("named", split([[1, np.nan]], ["c", "a"]), "data[0], column 'a' is missing"),
        ("named", split([[1, 2], [1]], ["c", "a"]), 'data[1] has 1 value, but "columns" has 2'),
        ("named", split([[1, 2, 3]], [2, 1, 0]), "unknown column '2'"),
        ("named", split([[1, 2, 3]], [["a", "b"]] * 3), "columns[0] is a list"),
        ("named", split([[1, 2, 3]], index=[0, 1]), '"data" has 1 row, but "index" has 2'),
        ("named", split([[1, 2, 3]], dtypes=[]), "unknown key 'dtypes'"),
        ("named", split([]), '"data" in "dataframe_split" is empty'),
        ("named", {"dataframe_split": "{}"}, "is the text '{}'; expected an object"),
        ("named", split([[1, 2, 3]]) | {"params": {"b": 1}}, '"params" would have no effect'),
        ("named", split([[1, 2, 3]]) | {"dataframe_records": []}, "send one of them"),
        ("named", split([[1, 2, 3]]) | {"instances": [[1, 2, 3]]}, "send one of them"),
        ("named", {"columns": ["a"], "data": [[1]]}, 'goes in {"dataframe_split": ...}'),
        ("named", {"dataframe_records": [{"a": 1, "c": 1}, {"a": 1}]}, "from dataframe_records[1]"),
        ("nameless", {"dataframe_records": [{"p": 1, "q": 2, "r": 3}]}, "have no order"),
        ("text", {"dataframe_records": [{"text": 7}]}, "dataframe_records[0], column 'text' is 7"),
        ("history", split([[[1, 2]], [[0.5]]], ["seen"]), "data[1], column 'seen' at [0] is 0.5"),
    ],
)
def test_a_table_that_does_not_fit_is_told_why(served, model, body, message):
    with refused(400, message):
        post(served, model, body)


@pytest.mark.parametrize(
    ("content_type", "message"),
    [
        ("text/csv; header=yes", "expected present or absent"),
        ("text/csv; charset=punycode", "'punycode' is not known"),
        ("text/csv; charset=latin99", "'latin99' is not known"),
        ("application/x-www-form-urlencoded", "for CSV, send `Content-Type: text/csv`"),
    ],
)
def test_a_wrong_content_type_is_named(served, content_type, message):
    with refused(400, message):
        post(served, "named", "1,2,3", content_type)


def test_the_limits_hold(served):
    with refused(413, "--max-request-values"):
        post(served, "single", "1\n" * (MAX_VALUES // 3))
    with refused(413, "row 2 is over the limit"):
        post(served, "history", "1\n" + '"1\n",' * 110_000 + "1234," * 110_000)
    with refused(400, "malformed CSV in row 2", "send text this long as JSON"):
        post(served, "text", "text\n" + "a" * 200_000)


def test_a_reply_in_csv_has_a_line_for_each_row(served):
    reply = post(served, "named", "a,b,c\n1,2,inf\n4,5,0.1", CSV, CSV)
    assert reply.headers["content-type"] == "text/csv; charset=utf-8"
    assert reply.text == "-1.0,-2.0,-Infinity\n-4.0,-5.0,-0.1\n"
    reply = post(served, "pipeline", "31,Oslo,12.5", CSV, WITH_HEADER)
    (row,) = predictions(served, "pipeline", "31,Oslo,12.5")
    scores = {f"output_probability.{k}": v for k, v in row["output_probability"].items()}
    found = pd.read_csv(io.StringIO(reply.text))
    assert found.pop("output_label").tolist() == [row["output_label"]]
    assert found.to_dict("records") == [pytest.approx(scores, rel=1e-12)]


def test_a_long_reply_in_csv_keeps_every_row_in_order(served):
    numbers = range(1, 70_001)
    reply = post(served, "single", "\n".join(map(str, numbers)), CSV, WITH_HEADER)
    assert reply.text.split("\n") == ["y", *(f"-{each}.0" for each in numbers), ""]


def test_text_in_a_reply_is_no_formula_and_stays_one_cell(served):
    texts = ["=1+1", "@a", "-1", "a;=b", 'a,"b', "", "007"]
    reply = post(served, "text", {"instances": texts}, "", CSV)
    assert reply.text == '"\'=1+1"\n"\'@a"\n-1\n"a;=b"\n"a,""b"\n""\n007\n'


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("named", {"inputs": [[1, 2, 3]]}, 'send "instances"'),
        ("history", {"instances": [[1], [2, 3]]}, "rows of unequal length have no reply in CSV"),
        ("column_sums", "1,2,3", "output 'sums' is float32[3], which is not a row for each"),
    ],
)
def test_what_has_no_rows_has_no_reply_in_csv(served, model, body, message):
    with refused(400, message):
        post(served, model, body, CSV, CSV)


@pytest.mark.parametrize(
    "path",
    [
        *("/invocations", "/score", "/v1/models/named:regress"),
        *("/v1/models/named/versions/1:predict", "/v1/models/named/labels/stable:predict"),
    ],
)
@pytest.mark.parametrize("body", ["1,2,3", split([[1, 2, 3]])], ids=["csv", "split"])
def test_every_plain_route_takes_tables(served, path, body):
    reply = post(served, path, body)
    assert reply.json() == {"predictions": [[-1, -2, -3]]}
    assert reply.headers["x-model-version"] == "1"


def test_the_payload_log_has_what_it_takes_to_send_a_table_again(served, payloads):
    body = "c,a\n987,654\n"
    reply = post(served, "/invocations", body, WITH_HEADER, CSV)

    def logged():
        texts = (path.read_text() for path in payloads.rglob("*.jsonl"))
        lines = (line for text in texts for line in text.split("\n")[:-1] if "987,654" in line)
        return [each for each in map(json.loads, lines) if each["request"] == body]

    wait_until(logged)
    (line,) = logged()
    assert json.loads(line["request_headers"]) == {"content-type": WITH_HEADER, "accept": CSV}
    assert json.loads(line["inputs"]) == {"x": [[654, 7, 987]]}
    assert line["reply"] == reply.text == "-654.0,-7.0,-987.0\n"
