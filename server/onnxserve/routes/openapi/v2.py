"""The OpenAPI description of the routes under `/v2`."""

from onnxserve.codecs.v2.datatypes import DATATYPES
from onnxserve.routes.openapi.shorthand import (
    ANY,
    BOOLEAN,
    BYTES,
    INTEGER,
    OBJECT,
    SEQUENCE_HEADERS,
    STRING,
    array,
    by_name,
    json_content,
    operation,
    record,
)
from onnxserve.routes.v2_descriptions import server_metadata

_TAG = "Open Inference Protocol"
_TENSOR = {"name": STRING, "datatype": {"enum": list(DATATYPES.values())}, "shape": array(INTEGER)}
_TENSOR_WITH_DATA = record(_TENSOR, data=array(ANY), parameters=OBJECT)
_MEASUREMENTS = {"name": "measurements", "datatype": "FP32"}
_SPECIES = {"name": "species", "datatype": "BYTES"}

INFER = operation(
    _TAG,
    "Run a model. With `Inference-Header-Content-Length`, binary tensors follow the JSON",
    json_content(
        record(
            {"model_name": STRING, "model_version": STRING, "outputs": array(_TENSOR_WITH_DATA)},
            id=STRING,
        ),
        iris={
            "model_name": "iris",
            "model_version": "1",
            "outputs": [_SPECIES | {"shape": [1], "data": ["setosa"]}],
        },
    )
    | {"application/octet-stream": BYTES},
    json_content(
        record(
            {"inputs": array(_TENSOR_WITH_DATA)},
            id=STRING,
            parameters=record({}, timeout=INTEGER, binary_data_output=BOOLEAN),
            outputs=array(
                record(
                    {"name": STRING},
                    parameters=record({}, binary_data=BOOLEAN, classification=INTEGER),
                )
            ),
        ),
        iris={
            "inputs": [_MEASUREMENTS | {"shape": [1, 4], "data": [5.1, 3.5, 1.4, 0.2]}],
            "outputs": [{"name": "species"}],
        },
    )
    | {"application/octet-stream": BYTES},
) | {"parameters": SEQUENCE_HEADERS}
SERVER_METADATA = operation(
    _TAG,
    "The server's name, version and extensions",
    json_content(
        record({"name": STRING, "version": STRING, "extensions": array(STRING)}),
        server=server_metadata(),
    ),
)
MODEL_METADATA = operation(
    _TAG,
    "A model's tensors",
    json_content(
        record(
            {"name": STRING, "versions": array(STRING), "platform": STRING}
            | dict.fromkeys(("inputs", "outputs"), array(record(_TENSOR)))
        ),
        iris={
            "name": "iris",
            "versions": ["1"],
            "platform": "onnxruntime_onnx",
            "inputs": [_MEASUREMENTS | {"shape": [-1, 4]}],
            "outputs": [_SPECIES | {"shape": [-1]}],
        },
    ),
)
MODEL_READY = operation(
    _TAG,
    "Whether a model serves",
    json_content(record({"name": STRING, "ready": BOOLEAN}), iris={"name": "iris", "ready": True}),
)
MODEL_CONFIG = operation(
    _TAG,
    "A model's configuration, in Triton's terms",
    json_content(
        record(
            {"name": STRING, "max_batch_size": INTEGER}
            | dict.fromkeys(
                ("input", "output"),
                array(record({"name": STRING, "data_type": STRING, "dims": array(INTEGER)})),
            )
        ),
        iris={
            "name": "iris",
            "max_batch_size": 0,
            "input": [{"name": "measurements", "data_type": "TYPE_FP32", "dims": [-1, 4]}],
            "output": [{"name": "species", "data_type": "TYPE_STRING", "dims": [-1]}],
        },
    ),
)
_MODEL_STATISTICS = record(
    {"name": STRING, "version": STRING, "inference_count": INTEGER, "execution_count": INTEGER},
    last_inference=INTEGER,
    inference_stats=by_name(record({"count": INTEGER, "ns": INTEGER})),
    batch_stats=array(OBJECT),
)
STATISTICS = operation(
    _TAG,
    "Counts and times, over every dialect",
    json_content(
        record({"model_stats": array(_MODEL_STATISTICS)}),
        iris={
            "model_stats": [
                {"name": "iris", "version": "1", "inference_count": 8, "execution_count": 2}
            ]
        },
    ),
)
