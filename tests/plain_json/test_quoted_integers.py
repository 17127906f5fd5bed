"""JavaScript sends an id of 64 bits as text."""

import pytest

IDS = {"int64": [2**63 - 1, -(2**63), 2**53 + 1, 0], "uint64": [2**64 - 1, 2**53 + 1, 0]}


def predict(server, element, body):
    return server.http.post(f"/v1/models/echo_{element}:predict", json=body)


@pytest.mark.parametrize("repeats", [1, 10_000])
@pytest.mark.parametrize("element", IDS)
def test_it_is_read_exactly(server, element, repeats):
    ids = [*IDS[element] * repeats, 7]
    sent = [*map(str, ids[:-1]), 7]
    assert predict(server, element, {"inputs": sent}).json() == {"outputs": ids}
    assert predict(server, element, {"instances": sent}).json() == {"predictions": ids}
    tensor = {"name": "x", "datatype": element.upper(), "shape": [len(ids)], "data": sent}
    reply = server.http.post(f"/v2/models/echo_{element}/infer", json={"inputs": [tensor]})
    assert reply.json()["outputs"][0]["data"] == ids


@pytest.mark.parametrize(
    ("element", "text", "words"),
    [
        ("int64", str(2**63), "outside int64"),
        ("uint64", "-1", "outside uint64"),
        ("int32", "1", "expected an integer"),
        *(
            ("int64", text, "expected an integer")
            for text in ("007", "1.0", "1e3", "+1", " 1", "1\n", "", "-0", "1_0", "١", "9" * 5000)
        ),
    ],
    ids=lambda text: text[:20],
)
def test_other_text_is_refused(server, element, text, words):
    reply = predict(server, element, {"inputs": [1, text]})
    assert reply.status_code == 400 and words in reply.json()["error"]
    assert "at [1]" in reply.json()["error"]
