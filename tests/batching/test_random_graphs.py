"""Whatever the analysis calls safe gives each request its lone answer, merged and padded.

For a long run, set RANDOM_GRAPHS to a larger number.
"""

import os
import random
import re
from collections import Counter

import numpy as np
import pytest

from onnxserve.analysis.rows.facts import RULES
from onnxserve.scheduling.merging import Merger
from onnxserve.schemas.model_file import all_nodes
from support import random_graphs
from support.layouts import layout_of
from support.reference import open_session

GRAPH_COUNT = int(os.environ.get("RANDOM_GRAPHS", "1500"))
ENOUGH_FOR_EVERY_OPERATOR = 20_000
# Their rules refuse whatever comes.
NEVER_SAFE = """Bernoulli Compress DynamicQuantizeLSTM DynamicQuantizeLinear DynamicQuantizeMatMul
    Multinomial NonMaxSuppression NonZero RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Unique""".split()
# Of another opset than these graphs', or with values that are no floats. Exports cover the latter.
OUT_OF_REACH = (
    "RMSNormalization Swish TreeEnsemble Upsample StringNormalizer Tokenizer ZipMap".split()
)


def request_of(numbers, rows, length, odd_number=None):
    x = numbers.standard_normal((rows, length, 4), np.float32)
    x *= numbers.choice([1, 1, 30])
    if odd_number is not None:
        x[numbers.random(x.shape) < 0.2] = odd_number
    return {"x": x, "attention_mask": np.ones((rows, length), np.int64)}


def answer(session, request):
    try:
        return session.run(None, request)[0]
    except Exception:
        return None


def check(session, merger, requests):
    """Whether they were merged. If they were, each must have its lone answer."""
    extents = [merger.extent(request, ()) for request in requests]
    if None in extents or len({extent.key for extent in extents}) > 1:
        return False
    merged = answer(session, merger.merge(requests, extents))
    if merged is None:  # The server then runs them one by one.
        return False
    for request, share in zip(requests, merger.split({"y": merged}, extents), strict=True):
        alone = answer(session, request)
        assert alone is not None, "a request that fails alone has an answer when merged"
        assert share["y"].shape == alone.shape
        # Rounding grows with the largest number that went into a sum.
        largest = np.abs(alone[np.abs(alone) < 1e3]).max(initial=1)
        # Whether a sum that overflows ends as an infinity or as NaN is a matter of rounding too.
        expected = np.where(np.isfinite(alone) | np.isfinite(share["y"]), alone, share["y"])
        np.testing.assert_allclose(share["y"], expected, rtol=2e-3, atol=2e-3 * largest)
    return True


@pytest.mark.timeout(GRAPH_COUNT / 5)
def test_no_accepted_graph_differs_when_merged_or_padded():
    counts, merged_operators, failures = Counter(), set(), []
    for seed in range(GRAPH_COUNT):
        body, model = random_graphs.random_graph(random.Random(seed))
        layout = layout_of(model)
        if layout.obstacle:
            continue
        try:
            session = open_session(model)
        except Exception:  # Not a valid graph, so it would never be served.
            continue
        numbers = np.random.default_rng(seed)
        trials = [
            ("merged", Merger(layout), [(1, length), (2, length), (1, length, odd_number)])
            for length, odd_number in (
                (4, None),
                (2, np.inf),
                (4, np.nan),
                (9, -np.inf),
                (9, np.nan),
            )
        ]
        if not layout.padding.obstacle:
            padder = Merger(layout, layout.padding)
            trials += [
                ("padded", padder, [(1, length) for length in lengths])
                for lengths in ((1, 2, 4), (3, 5, 6, 4), (2, 19))
            ]
        for kind, merger, forms in trials:
            try:
                if check(session, merger, [request_of(numbers, *form) for form in forms]):
                    counts[kind] += 1
                    merged_operators.update(node.op_type for node in all_nodes(model))
            except AssertionError as error:
                failures.append(f"seed {seed}, {kind} {forms}:\n{body}{str(error)[:600]}")
                break
    print(counts)
    assert not failures, "\n\n".join(failures[:12])
    assert min(counts["merged"], counts["padded"]) > GRAPH_COUNT / 3
    if GRAPH_COUNT >= ENOUGH_FOR_EVERY_OPERATOR:
        assert operators_beyond(merged_operators) == set()


def test_the_graphs_draw_on_every_operator_that_has_a_rule():
    steps = " ".join(random_graphs.ANY_STEPS)
    assert operators_beyond(re.findall(r"\w+", steps)) == set()


def operators_beyond(covered):
    return {operator for _, operator in RULES} - {*covered, *NEVER_SAFE, *OUT_OF_REACH}
