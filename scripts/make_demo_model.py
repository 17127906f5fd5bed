"""Trains the classifier that `--demo` serves, on Fisher's iris data as scikit-learn ships it."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

TARGET = Path(__file__).resolve().parent.parent / "server/onnxserve/demo/iris.onnx"
NEW_NAMES = {
    "output_label": "species",
    "output_probability": "probabilities",
    "probabilities": "scores",
}


def main() -> None:
    iris = load_iris()
    species = iris.target_names[iris.target]
    classifier = LogisticRegression(max_iter=1000).fit(iris.data, species)
    model = to_onnx(
        classifier,
        name="iris",
        initial_types=[("measurements", FloatTensorType([None, 4]))],
        target_opset={"": 21, "ai.onnx.ml": 3},
    )
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [NEW_NAMES.get(name, name) for name in names]
    for output in model.graph.output:
        output.name = NEW_NAMES[output.name]
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.opset_import.sort(key=lambda opset: opset.domain)
    model.doc_string = "Tells three iris species apart by four measurements of the flower."
    onnx.helper.set_model_props(model, {"columns": ", ".join(iris.feature_names)})
    onnx.save(model, TARGET)
    print(f"wrote {TARGET.name}; training accuracy {classifier.score(iris.data, species):.3f}")


if __name__ == "__main__":
    main()
