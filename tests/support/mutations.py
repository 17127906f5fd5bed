"""Hypothesis strategies that damage a valid body."""

import copy
import json

from hypothesis import strategies as st

_AWKWARD = [
    *(None, True, 0, -1, 1.5, 300, 2**31, 2**63, 2**64, -(2**70), 10**400, 1e39, 1e308, -0.0),
    *(float("nan"), float("inf"), "", "NaN", "1", "-1", "9" * 5000, "\ud800", "é", "\0", "AAAA"),
    *([], {}, [[]], [None], [1, [2]], [[1], [2, 3]], {"b64": "!"}, {"tensor": {}}, {"": {}}),
]


@st.composite
def damaged_bytes(draw, valid):
    body = bytearray(valid)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(body)))
        patch = st.binary(min_size=1, max_size=1) | st.sampled_from([b"", b"\xff" * 9 + b"\x01"])
        body[start : start + draw(st.sampled_from([0, 1, 1, 1, 4, 1000]))] = draw(patch)
    return bytes(body)


@st.composite
def damaged_json(draw, valid):
    """Mostly well-formed JSON with members replaced, since damaged bytes rarely parse."""
    if draw(st.integers(0, 5)) == 5:
        return draw(damaged_bytes(json.dumps(valid).encode()))
    root = [copy.deepcopy(valid)]
    for _ in range(draw(st.integers(1, 2))):
        parent, key = draw(st.sampled_from(list(_places(root))))
        if isinstance(parent, dict) and draw(st.integers(0, 5)) == 5:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(draw(st.sampled_from(_AWKWARD)))
    return json.dumps(root[0]).encode()


def _places(node):
    if isinstance(node, dict | list):
        for key in sorted(node) if isinstance(node, dict) else range(len(node)):
            yield from _places(node[key])
            yield node, key
