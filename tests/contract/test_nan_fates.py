"""What the graph shows of a NaN's way from each input column to the outputs."""

import pytest
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from onnxserve.analysis.nan_fates import with_nan_fates
from onnxserve.core.element_types import FLOAT32
from onnxserve.core.missing_values import NanFate
from onnxserve.core.signature import InputSpec
from onnxserve.core.value_types import TensorType
from onnxserve.schemas.model_file import read_outline
from support import exports, zoo

EXPECTED, SHOWN = NanFate(is_expected=True), NanFate()


def fates(model):
    spec = InputSpec(model.graph.input[0].name, TensorType(FLOAT32, (None, 4)))
    return list(with_nan_fates(read_outline(model.SerializeToString()), [spec])[0].nan_fates)


def fitted(*steps):
    return to_onnx(make_pipeline(*steps).fit(exports.IRIS_X, exports.IRIS_Y), exports.IRIS_X[:1])


@pytest.mark.parametrize(
    ("steps", "fate"),
    [
        ([LogisticRegression(max_iter=500)], SHOWN),
        ([SimpleImputer(), KNeighborsClassifier()], EXPECTED),
        ([KNNImputer(), KNeighborsClassifier()], EXPECTED),
        ([StandardScaler(), DecisionTreeClassifier(random_state=0)], EXPECTED),
        ([KNeighborsClassifier()], NanFate(hidden_by="TopK")),
        ([SimpleImputer(missing_values=-1.0), KNeighborsClassifier()], NanFate(hidden_by="TopK")),
        ([BernoulliNB()], NanFate(hidden_by="Greater")),
        (
            [PCA(2), DecisionTreeClassifier(random_state=0)],
            NanFate(hidden_by="TreeEnsembleClassifier"),
        ),
    ],
    ids=str,
)
def test_scikit_learn_exports(steps, fate):
    assert fates(fitted(*steps)) == [fate] * 4


def test_lightgbm_expects_nan():
    assert fates(exports.lightgbm()) == [EXPECTED] * 4


def test_each_column_has_its_own_fate():
    columns = ColumnTransformer([("a", SimpleImputer(), [3, 0]), ("b", StandardScaler(), [1])])
    hidden = NanFate(hidden_by="TopK")
    assert fates(fitted(columns, KNeighborsClassifier())) == [EXPECTED, hidden, EXPECTED, EXPECTED]


def test_a_classifier_that_gives_only_its_label_hides_nan():
    model = fitted(LogisticRegression(max_iter=500))
    del model.graph.output[1:]
    assert fates(model) == [NanFate(hidden_by="LinearClassifier")] * 4


@pytest.mark.parametrize(
    ("nodes", "fate"),
    [
        ("y = Relu(x)", NanFate(hidden_by="Relu")),
        ("i = Cast<to = 7>(x) y = Cast<to = 1>(i)", NanFate(hidden_by="Cast")),
        ("i = CastLike(x, whole) y = Cast<to = 1>(i)", NanFate(hidden_by="CastLike")),
        ("y = CastLike(x, zero)", SHOWN),
        ("y = ai.onnx.ml.SVMRegressor<one_class = 1>(x)", NanFate(hidden_by="SVMRegressor")),
        ("y = ai.onnx.ml.SVMRegressor<one_class = 0>(x)", SHOWN),
        ("c, y = ai.onnx.ml.SVMClassifier<prob_a = [1.]>(x)", NanFate(hidden_by="SVMClassifier")),
        ("c, y = ai.onnx.ml.SVMClassifier(x)", SHOWN),
        ("low = Less(x, zero) y = Where(low, zero, x)", NanFate(hidden_by="Less")),
        ("gap = IsNaN(x) z = Where(gap, zero, x) y = Relu(z)", EXPECTED),
        ("kept = Equal(x, x) z = Where(kept, x, zero) y = Relu(z)", EXPECTED),
        ("z = Where(mask, x, zero) y = Relu(z)", SHOWN),
        ("z = Relu(x) y = Add(x, z)", SHOWN),
    ],
)
def test_operators(nodes, fate):
    head = "g (float[n, 4] x, bool[n, 4] mask) => (float[n, 4] y)"
    constants = "<float zero = {0}, int64 whole = {0}>"
    assert fates(zoo.from_text(f"{head} {constants} {{ {nodes} }}")) == [fate] * 4
