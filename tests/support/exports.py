"""Models as scikit-learn and LightGBM users export them, with every default left alone."""

import numpy as np
import onnxmltools
import pandas as pd
from lightgbm import LGBMClassifier
from onnxmltools.convert.common import data_types as lightgbm_types
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

IRIS_X, IRIS_Y = load_iris(return_X_y=True)
IRIS_X = IRIS_X.astype(np.float32)


def classifier():
    return to_onnx(RandomForestClassifier(5, random_state=0).fit(IRIS_X, IRIS_Y), IRIS_X[:1])


def regressor():
    return to_onnx(LinearRegression().fit(IRIS_X, IRIS_Y), IRIS_X[:1])


def lightgbm():
    model = LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(IRIS_X, IRIS_Y)
    input_type = lightgbm_types.FloatTensorType([None, 4])
    return onnxmltools.convert_lightgbm(model, initial_types=[("input", input_type)])


def tfidf(**options):
    texts = ["free money now", "meeting at noon", "win free prizes", "lunch at the café"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, ["spam", "ham"] * 2)
    return to_onnx(
        model,
        initial_types=[("text", StringTensorType([None, 1]))],
        options={TfidfVectorizer: options} if options else None,
    )


def mixed_columns():
    frame = pd.DataFrame(
        {
            "age": np.array([31, np.nan, 52, 23], np.float32),
            "city": pd.Series(["Oslo", "Lima", "Oslo", "Pune"], dtype=object),
            "monthly spend ($)": np.array([10, 20, 35, 5], np.float32),
        }
    )
    numeric = make_pipeline(SimpleImputer(), StandardScaler())
    columns = ColumnTransformer(
        [("numbers", numeric, ["age", "monthly spend ($)"]), ("city", OneHotEncoder(), ["city"])]
    )
    model = make_pipeline(columns, LogisticRegression()).fit(frame, ["stays", "leaves"] * 2)
    return to_onnx(model, frame[:1])


def dict_vectorizer():
    rows = [{"a": 1.0, "b": 2.0}, {"b": 1.0, "c": 4.0}, {"a": 3.0}]
    model = make_pipeline(DictVectorizer(sparse=False), LinearRegression()).fit(rows, [1, 2, 3])
    input_type = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    return to_onnx(model, initial_types=[("features", input_type)])


EXPORTS = (classifier, regressor, lightgbm, tfidf, mixed_columns, dict_vectorizer)
