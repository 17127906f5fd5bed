"""Each row of a table gets its own answer from `onnxserve predict`, or the job names it."""

import csv
import io

import numpy as np
import pytest

from onnxserve.cli.remote import Remote
from support.folders import write

IRIS = "sepal_length,sepal_width,petal_length,petal_width\n5.1,3.5,1.4,0.2\n"
SIGNS = "spend ($),A+,x_1_1\n1,2,3\n"
PRICES = "name,x\na,1\nb,2\nc,4\n"
LONG = "x\n" + "1.25\n12.5\n" * 10
INCHES = 'id,text\n1,"Good\n2,ok\n3,a screen of 5"\n'
NO_HEADER, NO_FOOTER = "--header-row=0", "--footer-rows=0"


def values(printed):
    return [" ".join(row) for row in csv.reader(io.StringIO(printed))][1:]


@pytest.mark.parametrize(
    ("model", "content", "words"),
    [
        ("words", "id,text\n1,a\n2,\n3,b\n", "row 3, column 2 ('text') is empty"),
        ("words", 'text\na\n""\nb\n', "row 3, column 1 ('text') is empty"),
        ("words", 'text\na\n""\n', "row 3, column 1 ('text') is empty"),
        ("words", "text\na\n\nb\n", "row 3 is empty"),
        ("any", "a,b\n1,2\n,\n3,4\n", "row 3 is empty"),
        ("iris", IRIS + "6.7,3.0", "row 3 ends before column 3 ('petal_length')"),
        ("iris", IRIS + "6.7,3.0,5.2,", "stops in row 3, column 4 ('petal_width')"),
        ("iris", IRIS + "6.7,3.0,5.2,2.", "stops in row 3, column 4 ('petal_width')"),
        ("single", LONG + "12", "stops in row 22, column 1 ('x')"),
        ("single", "x\n" + "1.5e+02\n" * 20 + "1.5e+0", "stops in row 22"),
        ("single", "x\n1\n2\0\0\0", "zero bytes"),
        ("echo", "id,text\n1,a\0\0\0\0b\n3,c\n", "zero bytes"),
        ("single", "#DIV/0!\n1\n", "row 1, column 1 is '#DIV/0!'"),
        ("any", "None,<NA>\n1,2\n", "row 1, column 1 is 'None'"),
        ("iris", IRIS + "6.7,,5.2,2.3\n", "row 3, column 2 ('sepal_width') is empty"),
        ("iris", IRIS.replace("3.5", "NA"), "row 2, column 2 ('sepal_width') is 'NA'"),
        ("single", "x,note\n1,a\n2", "row 3 ends before column 2 ('note')"),
        ("echo", "id,text\n1,a\n\ufeffID,Text\n2,b\n", "row 3 repeats the header"),
        ("single", "name,x\na,1\nSubtotal,1\nb,2\n", "row 3 starts with 'Subtotal'"),
        ("signs", SIGNS.replace("$", "€"), "column 1 ('spend (€)') is like 'spend ($)'"),
        ("signs", SIGNS.replace(" ($)", ""), "column 1 ('spend') is like 'spend ($)'"),
        ("signs", SIGNS.replace("A+", "A-"), "column 2 ('A-') is like 'A+'"),
        ("signs", SIGNS.replace("1_1", "11"), "column 3 ('x_11') is like 'x_1_1'"),
        ("dollars", "age,city,monthly spend (€)\n1,Oslo,2\n", "('monthly spend (€)') is like"),
        ("single", "x %\n1\n", "('x %') is like 'x'"),
        ("sums", "id,a,b\n1,2,3\n", "say which"),
        ("sums", "-,-,-\n1,2,3\n", "may be a header or an example"),
    ],
)
def test_a_row_is_never_lost_or_made_up(predict, tmp_path, model, content, words):
    output = "out.csv" if model in ("iris", "dollars", "echo") else "out.npy"
    assert words in predict(model, content, "-o", output)[1]
    assert not (tmp_path / output).exists()


@pytest.mark.parametrize(
    ("model", "content", "flag", "rows"),
    [
        ("echo", "text\na\n\nb\n\n", "--empty-rows=skip", ["a", "b"]),
        ("echo", "text\na\n\nb\n\n", "--empty-rows=score", ["a", "", "b"]),
        ("echo", "id,text\n1\n2,b\n", "--pad-short-rows", ["", "b"]),
        ("echo", INCHES, "--quotes=text", ['"Good', "ok", 'a screen of 5"']),
        ("echo", INCHES, "--quotes=csv", ["Good\n2,ok\n3,a screen of 5"]),
        ("echo", 'id\ttext\na\t"b\nc\td"\n', "--quotes=text", ['"b', 'd"']),
        ("echo", 'id\ttext\na\t "Hi," she said\n', "--quotes=text", ['"Hi," she said']),
        ("echo", "review\na\n", "--header-row=1", ["a"]),
        ("single", "Title\n\nprice;\n1,5;\n2,5;", "--separator=;", ["1.5", "2.5"]),
        ("echo", "id;text\n1;a,b,c\n2;d,e,f\n", "--separator=;", ["a,b,c", "d,e,f"]),
        ("echo", "good\nText!\nbad, very", NO_HEADER, ["good", "Text!", "bad, very"]),
        ("echo", "a\n" * 60 + "b, c", NO_HEADER, ["a"] * 60 + ["b, c"]),
        ("echo", "a\nb\ntext\nc\n", NO_HEADER, ["a", "b", "text", "c"]),
        ("echo", "Title\nMore\nText\na", "--header-row=3", ["a"]),
        ("single", "a,1\n\nname,x\nb,2\n", "--header-row=3", ["2.0"]),
        ("any", "0,1\n2,3\n", "--header-row=1", ["2.0 3.0"]),
        ("any", "0,1\n2,3\n", NO_HEADER, ["0.0 1.0", "2.0 3.0"]),
        ("single", PRICES + "TOTAL:,9\n", "--footer-rows=1", ["1.0", "2.0", "4.0"]),
        ("single", PRICES + "Summe,7\n", "--footer-rows=1", ["1.0", "2.0", "4.0"]),
        ("single", PRICES + ",7\n", NO_FOOTER, ["1.0", "2.0", "4.0", "7.0"]),
        ("single", "name,x\nTotal,1\n", NO_FOOTER, ["1.0"]),
        ("single", "name,x\na,1\n\nSource: us\n,\nPage 1\n\n", "--footer-rows=2", ["1.0"]),
        ("echo", "id,text\n1,a\nEnd of report,\n", "--footer-rows=1", ["a"]),
        ("signs", SIGNS.replace("A+", "A-"), "--column=A+=A-", ["1.0 2.0 3.0"]),
        ("echo", "text\nŁódź".encode("cp1250"), "--encoding=cp1250", ["Łódź"]),
        ("echo", "text\nCafé".encode("cp1252"), "--encoding=cp1252", ["Café"]),
    ],
)
def test_what_is_ambiguous_asks_for_the_flag_that_settles_it(predict, model, content, flag, rows):
    printed, error = predict(model, content)
    assert printed is None and flag.partition("=")[0] in error
    assert values(predict(model, content, flag)[0]) == rows


@pytest.mark.parametrize(
    ("model", "content", "rows"),
    [
        ("echo", "id,text\n1,\n2,b\n", ["", "b"]),
        ("echo", 'text\n""\nb\n \n\n', ["", "b"]),
        ("echo", 'id,text\n1,"Hello\nWell, then"\n', ["Hello\nWell, then"]),
        ("single", "-inf\n1\n", ["-Infinity", "1.0"]),
        ("any", "Infinity,+Inf\n1,2\n", ["Infinity Infinity", "1.0 2.0"]),
        ("single", LONG + "1.5", ["1.25", "12.5"] * 10 + ["1.5"]),
        ("single", LONG + "12\n", ["1.25", "12.5"] * 10 + ["12.0"]),
        ("single", "x\n1.5\n2.5\n3", ["1.5", "2.5", "3.0"]),
        ("echo", "text,id\ntotal,1\n", ["total"]),
        ("any", "1,1\n2,2\n3,3\n", ["1.0 1.0", "2.0 2.0", "3.0 3.0"]),
        ("signs", "X 1-1,Spend($),a+\n3,1,\n", ["1.0 9.0 3.0"]),
        ("signs", "x_1_1,spend ($)\n3,1\n", ["1.0 9.0 3.0"]),
        ("lenient", "id,x\n1,\n", ["0.0 0.0"]),
    ],
)
def test_what_is_plain_needs_no_flag(predict, model, content, rows):
    assert values(predict(model, content)[0]) == rows


def test_kept_text_is_never_garbled(predict):
    content = "name,x\nZoë,1\n".encode("cp1252")
    assert "not valid utf-8 near 'name,x\\nZo" in predict("single", content, "--keep=name")[1]


def test_an_alias_says_which_sign_an_input_has_lost(predict):
    content = "age,city,Monthly spend ($)\n1,Oslo,2\n"
    assert values(predict("dollars", content)[0]) == values(predict("churn", content)[0])


def test_answers_do_not_depend_on_where_the_table_is_cut(predict):
    content = "x\n" + "1\n" * 1001
    assert "another answer alone than among others" in predict("running", content)[1]
    printed, _ = predict("running", content, "--chunk-rows=1001")
    assert np.float32(values(printed)).tolist() == list(range(1, 1002))
    assert values(predict("running", "x\n1\n1", "--chunk-rows=1")[0]) == ["1.0", "1.0"]


def test_a_file_that_changes_during_the_job_fails_it(predict, tmp_path, monkeypatch):
    post = Remote.post
    monkeypatch.setattr(Remote, "post", lambda *a: write(tmp_path / "in.csv", "x\n7") and post(*a))
    assert "changed while it was read" in predict("single", "x\n1\n2\n", "--chunk-rows=1")[1]
