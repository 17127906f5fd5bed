"""JSON lines, Parquet, gzip and standard input, and the rows that do not fit."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import shlex
import socket
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from onnxserve.cli.files.samples import requests_from
from onnxserve.cli.remote import Remote
from support import exports
from support.colour_models import picture
from support.doc_examples import aimed_at, examples
from support.folders import names_here, write
from support.programs import run
from support.reference import run_directly
from support.server import COMMAND, ROOT

SPEND = "monthly spend ($)"
PEOPLE = [
    {"id": "007", "age": 31, "city": "Oslo", SPEND: 10.5},
    {"id": "008", "age": None, "city": "Lima", SPEND: 1234.25},
]
CSV = f"id,age,city,{SPEND}\n007,31,Oslo,10.5\n008,,Lima,1234.25\n"


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(table):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, file)
    return file.getvalue()


def parsed(text):
    return list(map(json.loads, text.splitlines()))


def saved(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist(maps_as_pydicts="strict")
    text = Path(name).read_text("utf-8-sig")
    if name.endswith(".csv"):
        return list(csv.DictReader(io.StringIO(text)))
    return parsed(text) if name.endswith(".jsonl") else json.loads(text)


CONTENTS = {"csv": CSV.encode(), "jsonl": json_lines(PEOPLE).encode(), "parquet": parquet(PEOPLE)}


@pytest.mark.parametrize(
    ("kind", "way", "output"),
    [
        ("csv", "gzip", "parquet"),
        ("csv", "pipe", "jsonl"),
        ("jsonl", "file", "parquet"),
        ("jsonl", "gzip pipe", "json"),
        ("parquet", "file", "jsonl"),
        ("parquet", "gzip", "parquet"),
        ("parquet", "pipe", "json"),
    ],
)
def test_each_format_gets_what_onnxruntime_gives(predict, monkeypatch, kind, way, output):
    content = gzip.compress(CONTENTS[kind]) if "gzip" in way else CONTENTS[kind]
    # A name that DuckDB would take for a pattern, and that would end a string of SQL.
    name, output = f"it's [a]*.{kind}" + ".gz" * ("gzip" in way), f"o'[1].{output}"
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        given = (None, "-") if "pipe" in way else (content, name)
        assert predict("churn", given[0], "--keep=id", "-o", output, name=given[1])[0] == ""
    inputs = {
        "age": np.float32([[31], [np.nan]]),
        "city": np.array([["Oslo"], ["Lima"]], object),
        "monthly_spend____": np.float32([[10.5], [1234.25]]),
    }
    labels, scores = run_directly(exports.mixed_columns(), inputs).values()
    rows = saved(output)
    assert [(row["id"], row["output_label"]) for row in rows] == [
        ("007", labels[0]),
        ("008", labels[1]),
    ]
    assert [np.float32(row["output_probability"]["stays"]) for row in rows] == [
        each["stays"] for each in scores
    ]
    assert set(names_here()) <= {name, output}


@pytest.mark.parametrize("encode", [json_lines, parquet])
@pytest.mark.parametrize(
    ("model", "rows", "flags", "expected"),
    [
        ("sums", [{"id": 1, "x": [1, 2, 3]}], "", [{"y": [6, 6, 6]}]),
        ("sums", [{"id": 1, "v": [1, 2, 3]}], "--keep=id", [{"id": 1, "y": [6, 6, 6]}]),
        ("sums", [{"u": [0], "v": [1, 2, 3]}], "--column=v", [{"y": [6, 6, 6]}]),
        ("sums", [{"x": 1, "b": True, "c": "3"}], "", [{"y": [5, 5, 5]}]),
        ("any", [{"x": [1.5]}, {"x": [2, 3]}], "", [{"x": [1.5]}, {"x": [2, 3]}]),
        ("series", [{"x": [[1], [2]]}], "", [{"x": [[1], [2]]}]),
        ("signs", [{"v": [1, None, 3]}], "", [{"x": [1, 9, 3]}]),
        ("whole", [{"x": 2**62 + 1}], "", [{"x": [2**62 + 1]}]),
        ("single", [{"x": float("-inf")}], "", [{"x": ["-Infinity"]}]),
        ("echo", [{"text": " 2020-01-01 "}], "", [{"text": " 2020-01-01 "}]),
        ("ids", [{"input_ids": [2, 4, 3]}], "", [{"logits": [9, 0]}]),
    ],
)
def test_cells_keep_their_types_and_may_hold_lists(predict, encode, model, rows, flags, expected):
    name = "in.jsonl" if encode is json_lines else "in.parquet"
    assert parsed(predict(model, encode(rows), *flags.split(), name=name)[0]) == expected


def test_lines_may_be_bare_values_or_differ_in_their_keys(predict):
    assert parsed(predict("sums", "[1,2,3]\r\n\n[0,0,1]", name="a.ndjson")[0])[1] == {"y": [1] * 3}
    lines = [{"x_1_1": 3, "spend ($)": 1}] * 1500 + [{"A+": 2, "spend ($)": 1, "x_1_1": 3}]
    rows = parsed(predict("signs", json_lines(lines), name="in.jsonl")[0])
    assert rows[-2:] == [{"x": [1, 9, 3]}, {"x": [1, 2, 3]}]
    vast = '{"id": 123456789012345678901234, "x": 1}'
    assert "123456789012345678901234" in predict("single", vast, "--keep=id", name="in.jsonl")[0]
    two = json_lines([{"a": [1, 2, 3], "b": [2, 2, 2]}])
    assert parsed(predict("arithmetic", two, name="in.jsonl")[0])[0]["product"] == [2, 4, 6]


def test_kept_columns_come_through_parquet_as_they_were(predict):
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
    kept = {
        "day": pa.array([moment.date(), None]),
        "at": pa.array([moment, None], pa.timestamp("us", "UTC")),
        "price": pa.array([decimal.Decimal("12345678901234567890.10"), None]),
        'r"aw': pa.array([b"\xff\\x00", b""]),
        "big": pa.array([2**64 - 1, 0], pa.uint64()),
        "limit": pa.array([float("inf"), None], pa.float32()),
        "tags": pa.array([[{"on": moment.date(), "n": 1}], []]),
    }
    table = pa.table(kept | {"v": [decimal.Decimal("1.250")] * 2})
    flags = [*(f"--keep={name}" for name in kept), "--column=v", "--decimal=comma"]
    assert predict("single", parquet(table), *flags, "-o", "o.parquet", name="in.parquet")[0] == ""
    result = pq.read_table("o.parquet")
    assert result.select(list(kept)).equals(pa.table(kept))
    assert result["x"].to_pylist() == [[1.25]] * 2 and result["x"].type.value_type == pa.float32()


def test_parquet_columns_that_differ_only_in_case_are_told_apart(predict):
    content = parquet([{"id": 1, "tags": [{"ID": 0}], "ID": 2, "X": 3, "x": 4}])
    printed, _ = predict("single", content, "--keep=ID", name="in.parquet")
    assert parsed(printed) == [{"ID": 2, "x": [4]}]


def test_a_kept_number_is_not_rounded(predict):
    content = parquet(pa.table({"id": pa.array([10**30 + 1], pa.decimal256(76, 38)), "x": [1]}))
    assert "would be rounded" in predict("single", content, "--keep=id", name="in.parquet")[1]
    assert parsed(predict("single", None, name="in.parquet")[0]) == [{"x": [1]}]
    vast = json_lines([{"ids": [10**24 + 1], "x": 1}])
    assert str(10**24 + 1) in predict("single", vast, "--keep=ids", name="in.jsonl")[0]


@pytest.mark.parametrize("chunk_rows", ["--chunk-rows=1", "--chunk-rows=2"])
def test_a_number_in_text_is_read_alike_in_whichever_chunk_it_falls(predict, chunk_rows):
    content = json_lines([{"x": "1.234"}, {"x": "1,5"}])
    failure = predict("single", content, chunk_rows, "-o", "out.csv", name="in.jsonl")[1]
    assert "row 2, column 'x' is '1,5'; say how to read it with `--decimal" in failure
    printed, _ = predict("single", None, chunk_rows, "--decimal=comma", name="in.jsonl")
    assert parsed(printed) == [{"x": [1234]}, {"x": [1.5]}]


@pytest.mark.parametrize("odd", ["", "a\nb", "a\n=b", 'a"b', "a,b", " a", None, True, 1.5, ["a"]])
def test_any_kept_cell_stays_one_cell_of_csv(predict, odd):
    content = json_lines({"id": each, "x": 1} for each in ("a", odd, "z"))
    predict("single", content, "--keep=id", "-o", "out.csv", name="in.jsonl")
    shown = "" if odd is None else str(odd).replace("'", '"')
    assert [row["id"] for row in saved("out.csv")] == ["a", shown, "z"]


@pytest.mark.parametrize("flag", ["--rejects", "--output"])
@pytest.mark.parametrize(("name", "words"), [("a.csv.gz", "not be compressed"), ("-", "to print")])
def test_a_name_that_promises_something_else_is_refused(predict, flag, name, words):
    assert words in predict("churn", CSV, "--output-format=csv", flag, name)[1]
    assert names_here() == ["in.csv"]


def test_a_column_of_json_lines_gets_a_type_that_fits_all_its_rows(predict):
    rows = [{"x": 1, "n": 1, "mixed": 1, "day": "2020-01-01"}] * 1200
    rows.append({"x": 1, "n": 0.5, "mixed": "a", "day": None})
    flags = ("--keep=n", "--keep=mixed", "--keep=day", "-o", "out.parquet")
    predict("single", json_lines(rows), *flags, name="in.jsonl")
    assert saved("out.parquet")[-2:] == [
        {"n": 1, "mixed": "1", "day": "2020-01-01", "x": [1]},
        {"n": 0.5, "mixed": '"a"', "day": None, "x": [1]},
    ]


def test_a_tasks_answers_are_lists_in_parquet(predict):
    predict("names", "text\nc\na c b\n", "-o", "out.parquet")
    found = [[each["word"] for each in row["entities"]] for row in saved("out.parquet")]
    assert found == [[], ["a", "b"]]


@pytest.mark.parametrize(
    ("model", "name", "content", "words"),
    [
        ("single", "in.jsonl", '{"x": 1}\n\n{"x": ', "row 3 is not a line of valid JSON"),
        ("single", "in.jsonl", '{"x": 1, "x": 2}', "the key 'x' twice"),
        ("single", "in.jsonl", '{"x": 1e999}', "row 1, column 'x' is '1e999'; that is too large"),
        ("sums", "in.jsonl", '{"x": [1, 2, 3]}\n{"x": [1]}', "row 2, column 'x' is '[1]'"),
        ("words", "in.jsonl", '{"text": 5}', "expected text"),
        ("churn", "in.jsonl", '{"age": 1}', "the table has no column 'city'"),
        ("single", "in.json", '{"x": 1}\n{"x": 2}', "--input-format jsonl"),
        ("echo", "in.json", '["é"]'.encode("cp1252"), "--encoding"),
        ("churn", "in.parquet", CONTENTS["parquet"][:-9], "cannot be read as Parquet"),
        ("churn", "in.csv.gz", gzip.compress(CONTENTS["csv"])[:-9], "damaged or cut off"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_fault_is_named(predict, model, name, content, words):
    assert words in predict(model, content, name=name)[1]


@pytest.mark.parametrize(
    ("model", "name", "content", "header"),
    [
        ("churn", "in.csv", CSV.partition("\n")[0], '"output_label","output_probability.leaves"'),
        ("sums", "in.csv", "a;id;b;c\n", '"y.0","y.1","y.2"'),
        ("moods", "in.csv", "id,text\n", '"label","score"'),
        ("churn", "in.jsonl", "", '"output_label"'),
        ("churn", "in.parquet", parquet(pa.Table.from_pylist(PEOPLE)[:0]), '"output_label"'),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_table_with_no_rows_gives_an_empty_result(predict, model, name, content, header):
    for output in ("out.csv", "out.json", "out.jsonl", "out.parquet"):
        assert predict(model, content, "--keep=id", "-o", output, name=name)[0] == ""
        assert saved(output) == []
    assert Path("out.csv").read_text().startswith(f'"id",{header}')
    assert pq.read_schema("out.parquet").names[0] == "id"


def test_an_empty_array_has_the_outputs_shape(predict):
    predict("sums", "a,b,c\n", "-o", "out.npy")
    assert np.load("out.npy").shape == (0, 3)


@pytest.mark.parametrize("rejects", ["bad.csv", "bad.jsonl", "bad.parquet"])
def test_rows_that_do_not_fit_are_set_aside_whoever_finds_the_fault(predict, rejects):
    good = [f"{n},{n % 50},Oslo,2.5" for n in range(1200)]
    bad = {
        5: ("a,old,Oslo,1", "column 2 ('age') is 'old'; expected a number"),
        6: ("b,1,Rome,1", "column 3 ('city') is 'Rome', which was refused"),
        700: ("c,1,Oslo,1,5", "column 5 is '5'"),
        1002: ("d,1", "ends before column 3"),
        1100: ("Total,1,Oslo,1", "starts with 'Total'"),
    }
    lines = [f"row,age,city,{SPEND}", *good]
    clean = predict("churn", "\n".join(lines) + "\n", "--keep=row")[0]
    for number, (line, _) in bad.items():
        lines.insert(number - 1, line)
    printed, notes = predict("churn", "\n".join(lines) + "\n", "--keep=row", "--rejects", rejects)
    assert printed == clean and "5 of 1,205 rows did not fit" in notes
    for row, (number, (line, words)) in zip(saved(rejects), bad.items(), strict=True):
        assert (int(row["row"]), row["row_2"]) == (number, line.split(",")[0])
        assert words in row["reason"]
    assert saved(rejects)[2]["line"] == "c,1,Oslo,1,5"
    predict("churn", CSV, "--rejects", rejects)
    assert saved(rejects) == []


def test_lines_and_pictures_are_rejected_too(predict, tmp_path):
    content = '{"x": [1, 2, 3]}\nnot JSON\n{"x": [1], "note": {"a": 1}}\n'
    assert len(parsed(predict("sums", content, "--rejects=bad.jsonl", name="in.jsonl")[0])) == 1
    assert [(row["row"], row["note"], row["line"]) for row in saved("bad.jsonl")] == [
        (2, None, "not JSON"),
        (3, {"a": 1}, None),
    ]
    write(tmp_path / "b.png", b"no picture")
    predict("colours", picture("red"), "b.png", "--rejects=bad.csv", "-o", "o.json", name="a.png")
    assert [row["file"] for row in saved("o.json") + saved("bad.csv")] == ["a.png", "b.png"]


def test_rejects_hide_no_failure_of_the_whole_job(predict, tmp_path):
    earlier, flags = write(tmp_path / "out.csv", "earlier"), ("--rejects=bad.csv", "-o", "out.csv")
    assert "none of the rows fits" in predict("single", "x\na\nb\n", *flags)[1]
    assert len(saved("bad.csv")) == 2
    assert "may be cut off" in predict("churn", CSV[:-14], *flags)[1]
    assert "unclosed quote" in predict("churn", CSV.replace("Oslo", '"Oslo'), *flags)[1]
    assert "would overwrite" in predict("churn", CSV, "--rejects=in.csv")[1]
    assert "another file" in predict("churn", CSV, "--rejects=./out.csv", "-o", "out.csv")[1]
    assert earlier.read_text() == "earlier"
    assert names_here() == ["bad.csv", "in.csv", "out.csv"]


def test_rows_keep_their_numbers_and_cells_across_blocks(predict):
    texts = [f'"{n}\r\n, {n}"' if n % 97 == 0 else f" t{n}" for n in range(600)]
    content = "id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts))
    flags = ("--spaces=keep", "--output-format=jsonl", "--footer-rows=300")
    assert [row["text"] for row in parsed(predict("echo", content, *flags)[0])] == [
        text.strip('"') for text in texts[:300]
    ]
    assert "row 603 ends before" in predict("echo", content + "\n7\n")[1]


@pytest.mark.parametrize(
    ("model", "name", "content"),
    [("churn", "in.csv", CSV), ("words", "in.txt", "a b\nc\n"), ("colours", "a.png", None)],
)
def test_rows_and_pictures_become_requests(table_server, tmp_path, model, name, content):
    path, remote = (
        write(tmp_path / name, content or picture("red")),
        Remote(table_server.url, "k", 9),
    )
    metadata = remote.get_json(f"/v1/models/{model}/metadata")
    requests = requests_from(path, remote, model, metadata, limit=5)
    assert len({remote.post(*request).body for request in requests}) == (2 if content else 1)
    remote.close()


def test_the_manuals_example_even_where_a_proxy_is_set(table_server, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXSERVE_API_KEY", "k")
    monkeypatch.setenv("no_proxy", "")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for command, output in examples(ROOT / "docs/scoring.md"):
            own = aimed_at(table_server, command).replace("onnxserve", shlex.join(COMMAND))
            assert run("bash", "-c", own, cwd=tmp_path) == output
    assert [row["species"] for row in saved(str(tmp_path / "scored.parquet"))] == ["setosa"]
