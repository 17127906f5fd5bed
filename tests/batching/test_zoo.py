"""Models as today's tools export them: the verdict on each, and its merged and padded answers.

The files in zoo/ are tiny, with random weights. `make test-zoo` sets ZOO to the real ones.
"""

import asyncio
import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, neighbors
from sklearn.base import is_classifier
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from onnxserve.config.model_config import ModelConfig
from onnxserve.scheduling.merging import Merger
from onnxserve.schemas.model_file import read_outline
from support import engines
from support.exports import IRIS_X, IRIS_Y
from support.layouts import layout_of
from support.reference import open_session

IS_FULL_SIZE = "ZOO" in os.environ
FOLDER = Path(os.environ.get("ZOO", Path(__file__).with_name("zoo")))

PADDED, MERGED = "padded", "merged"  # Any other verdict is a part of the reason for refusing.
BOTH_SIZES = {
    **dict.fromkeys(
        """minilm minilm-eager minilm-opset23 minilm-torchscript minilm-fused minilm-4bit minilm-qdq
        distilbert distilbert-fused roberta mpnet t5-encoder""".split(),
        PADDED,
    ),
    "gpt2": MERGED,
    "minilm-dynamic-int8": "takes one scale from all rows",
}
FULL_SIZE = {
    **dict.fromkeys(
        """minilm-older minilm-older-fused minilm-older-multi-head ms-marco ms-marco-fused
        bert-base""".split(),
        PADDED,
    ),
    **dict.fromkeys(
        """resnet resnet-qdq dinov2 vit detr yolo wav2vec2 whisper-encoder
        pp-ocr-det pp-ocr-cls pp-ocr-rec""".split(),
        MERGED,
    ),
}
VERDICTS = BOTH_SIZES | FULL_SIZE if IS_FULL_SIZE else BOTH_SIZES
# A row, where the graph leaves its sizes open.
ROW_SHAPES = {
    "yolo": (3, 64, 96),
    "wav2vec2": (4000,),
    "pp-ocr-det": (3, 64, 96),
    "pp-ocr-cls": (3, 48, 192),
    "pp-ocr-rec": (3, 48, 160),
}
ESTIMATORS = {
    "nearest neighbours": neighbors.KNeighborsClassifier(),
    "nearest neighbours by distance": neighbors.KNeighborsClassifier(weights="distance"),
    "nearest neighbours' mean": neighbors.KNeighborsRegressor(metric="manhattan"),
    "bagged trees": ensemble.BaggingClassifier(n_estimators=3, max_features=3),
    "bagged regressors": ensemble.BaggingRegressor(n_estimators=3),
    "bagged linear models": ensemble.BaggingClassifier(LogisticRegression(C=0.01), n_estimators=3),
    "bagged neighbours": ensemble.BaggingClassifier(neighbors.KNeighborsClassifier(), 2),
    "boosted trees": ensemble.GradientBoostingClassifier(n_estimators=3),
    "an isolation forest": ensemble.IsolationForest(n_estimators=2),
    "a scaled support vector machine": make_pipeline(StandardScaler(), SVC()),
}


def request_of(session, name, random, rows, length):
    request = {}
    for each in session.get_inputs():
        if each.name == "input_ids":
            request[each.name] = random.integers(5, 99, (rows, length))
        elif each.name == "attention_mask":
            request[each.name] = np.ones((rows, length), np.int64)
        elif each.name == "token_type_ids":
            request[each.name] = random.integers(0, 2, (rows, length))
        else:
            shape = ROW_SHAPES.get(name, each.shape[1:])
            # Noise alone looks the same to a trained model, whatever the seed.
            waves = np.sin(np.arange(shape[-1]) * random.random((rows, *[1] * len(shape))))
            request[each.name] = np.float32(waves + random.standard_normal((rows, *shape)))
    return request


def assert_each_gets_its_lone_answer(session, merger, requests):
    names = [each.name for each in session.get_outputs()]
    extents = [merger.extent(request, ()) for request in requests]
    assert len({extent.key for extent in extents}) == 1
    merged = dict(zip(names, session.run(None, merger.merge(requests, extents)), strict=True))
    for request, share in zip(requests, merger.split(merged, extents), strict=True):
        for name, alone in zip(names, session.run(None, request), strict=True):
            np.testing.assert_allclose(share[name], alone, 1e-3, 1e-4 * np.abs(alone).max())
    # Were the rows' answers alike, mixing them would not show.
    assert any(not np.allclose(each[0], each[-1], 1e-2, 0) for each in merged.values())


@pytest.mark.parametrize("name", VERDICTS)
def test_an_export_has_its_verdict_and_gives_lone_answers(name):
    path, verdict, random = FOLDER / f"{name}.onnx", VERDICTS[name], np.random.default_rng(0)
    layout = layout_of(read_outline(path))
    if verdict not in (PADDED, MERGED):
        assert verdict in layout.obstacle
        return
    assert layout.obstacle == ""
    assert bool(layout.padding and not layout.padding.obstacle) == (verdict == PADDED)
    session = open_session(path)
    requests = [request_of(session, name, random, rows, 7) for rows in (1, 2)]
    assert_each_gets_its_lone_answer(session, Merger(layout), requests)
    if verdict == PADDED:
        forms = ((1, 1), (2, 12), (1, 5), (1, 23))
        requests = [request_of(session, name, random, *form) for form in forms]
        assert_each_gets_its_lone_answer(session, Merger(layout, layout.padding), requests)


@pytest.mark.parametrize("name", [n for n, each in VERDICTS.items() if each in (PADDED, MERGED)])
def test_the_probe_at_loading_agrees(name):
    async def loaded():
        async with engines.serving(FOLDER / f"{name}.onnx", ModelConfig()) as engine:
            return dataclasses.replace(engine.service.model_info("only", "").batching)

    verdict = asyncio.run(loaded())
    print(verdict)
    assert (verdict.safe, verdict.padding_reason == "") == (True, name != "gpt2"), verdict


def exported(estimator):
    """Without the ZipMap, which the server also takes off before it merges."""
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    options = {"zipmap": False} if is_classifier(estimator) else None
    opsets = {"": 21, "ai.onnx.ml": 3}
    return to_onnx(estimator.fit(IRIS_X, IRIS_Y), IRIS_X[:1], options=options, target_opset=opsets)


@pytest.mark.filterwarnings("ignore:Attribute `prob:FutureWarning")  # skl2onnx reads them.
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_is_merged_and_gives_lone_answers(name):
    model = exported(ESTIMATORS[name])
    layout = layout_of(model)
    assert layout.obstacle == ""
    # The rows that it was fitted to, so that neighbours tie.
    requests = [{"X": rows} for rows in np.split(IRIS_X, [1, 2, 5, 60, 61])]
    assert_each_gets_its_lone_answer(open_session(model), Merger(layout), requests)


def test_a_quadratic_discriminant_is_refused():
    """Its rows stay apart, but it stacks them class by class, which is not followed."""
    assert "joins across" in layout_of(exported(QuadraticDiscriminantAnalysis())).obstacle
