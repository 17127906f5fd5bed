"""The OpenAPI description of the routes under `/v1`, of `/score` and of the probes."""

from onnxserve.routes.openapi.shorthand import (
    ANY,
    BOOLEAN,
    BYTES,
    INTEGER,
    OBJECT,
    SEQUENCE_HEADERS,
    STRING,
    Schema,
    array,
    by_name,
    json_content,
    operation,
    record,
)

_FLOWER = [5.1, 3.5, 1.4, 0.2]
_TENSOR = record(
    {},
    dims=array({"type": ["integer", "string"]}),
    dataType={"type": ["integer", "string"]},
    rawData={"type": "string", "contentEncoding": "base64"},
    **{
        f"{kind}Data": array(ANY)
        for kind in ("float", "double", "int32", "int64", "uint64", "string")
    },
)
_VALUE = record({}, tensor=_TENSOR, sequence=OBJECT, map=OBJECT)
_PROTOBUF = {"application/x-protobuf": BYTES, "application/octet-stream": BYTES}
_SPLIT_FRAME = record(
    {"data": array(array(ANY))}, columns=array({"type": ["string", "integer"]}), index=array(ANY)
)
_FEATURES = ["sepal_length", "sepal_width", "petal_length", "petal_width"]
_FLOWER_LINE = ",".join(map(str, _FLOWER)) + "\n"
_VALUE_INFO = record(
    {"name": STRING, "kind": STRING, "type": STRING},
    element_type=STRING,
    data_type=INTEGER,
    shape=array(record({"size": INTEGER, "name": STRING})),
    unknown_rank=BOOLEAN,
    key_type=STRING,
    optional=BOOLEAN,
    labels=array(ANY),
    features=array(STRING),
)

PREDICT = operation(
    "Predict",
    "Run a model, on plain JSON in rows or columns, on a table as CSV or a pandas frame, or on a "
    "PredictRequest as JSON or protobuf",
    json_content(
        record({}, predictions=array(ANY), outputs=ANY, values=by_name(_VALUE)),
        rows={"predictions": ["setosa"]},
        columns={"outputs": ["setosa"]},
        dataframe_split={"predictions": ["setosa"]},
        dataframe_records={"predictions": ["setosa"]},
        tensorproto={
            "outputs": {"species": {"dims": ["1"], "dataType": 8, "stringData": ["c2V0b3Nh"]}}
        },
    )
    | _PROTOBUF
    | {"text/csv": {"schema": STRING | {"description": "A line for each row, with its outputs"}}},
    json_content(
        {
            "anyOf": [
                record({"instances": array(ANY)}, output_filter=array(STRING)),
                record({"inputs": ANY}, output_filter=array(STRING)),
                record({"dataframe_split": _SPLIT_FRAME}, output_filter=array(STRING)),
                record({"dataframe_records": array(OBJECT)}, output_filter=array(STRING)),
                record(
                    {}, inputs=by_name(_TENSOR), values=by_name(_VALUE), outputFilter=array(STRING)
                ),
            ]
        },
        rows={"instances": [_FLOWER], "output_filter": ["species"]},
        columns={"inputs": {"measurements": [_FLOWER]}, "output_filter": ["species"]},
        dataframe_split={
            "dataframe_split": {"columns": _FEATURES, "data": [_FLOWER]},
            "output_filter": ["species"],
        },
        dataframe_records={
            "dataframe_records": [dict(zip(_FEATURES, _FLOWER, strict=True))],
            "output_filter": ["species"],
        },
        tensorproto={
            "inputs": {"measurements": {"floatData": _FLOWER}},
            "outputFilter": ["species"],
        },
    )
    | _PROTOBUF
    | {
        "text/csv": {
            "schema": STRING,
            "examples": {
                "with_header": {"value": ",".join(_FEATURES) + "\n" + _FLOWER_LINE},
                "without_header": {"value": _FLOWER_LINE},
            },
        }
    },
) | {"parameters": SEQUENCE_HEADERS}
MODEL_NAMES = operation(
    "Models",
    "The models that are ready",
    json_content(record({"models": array(STRING)}), demo={"models": ["iris"]}),
)
MODEL_STATUS = operation(
    "Models",
    "The state of each version of a model",
    json_content(
        record(
            {
                "name": STRING,
                "ready": BOOLEAN,
                "model_version_status": array(
                    record({"version": STRING, "state": STRING}, status=by_name(STRING))
                ),
            }
        ),
        iris={
            "name": "iris",
            "ready": True,
            "model_version_status": [{"version": "1", "state": "AVAILABLE"}],
        },
    ),
)
MODEL_METADATA = operation(
    "Models",
    "A model's signature, properties and session",
    json_content(
        record(
            {"model_spec": by_name(STRING), "signature": by_name(array(_VALUE_INFO))},
            metadata=OBJECT,
            properties=by_name(STRING),
            session=OBJECT,
            placement=record({"kind": STRING, "reason": STRING}),
            batching=record(
                {"mode": STRING, "reason": STRING}
                | dict.fromkeys(("safe", "active", "pads"), BOOLEAN)
            ),
        ),
        iris={
            "model_spec": {"name": "iris", "version": "1"},
            "signature": {
                "inputs": [{"name": "measurements", "kind": "tensor", "type": "float32[batch, 4]"}],
                "outputs": [{"name": "species", "kind": "tensor", "type": "string[batch]"}],
            },
        },
    ),
)


def _probe(summary: str, key: str) -> Schema:
    return operation("Health", summary, json_content(record({key: BOOLEAN}), yes={key: True}))


LIVE = _probe("Whether the process answers", "live")
READY = _probe("Whether the models have loaded, and no shutdown has begun", "ready")
# As on ONNX Runtime Server the reply has no Content-Type, so it has no content to describe.
HEALTHY = operation("Health", "Readiness, with the text `Healthy`", {})
METRICS = operation(
    "Health",
    "Counters for the whole server, in Prometheus's format",
    {"text/plain": {"example": 'onnxserve_worker_restarts_total{cause="SIGFPE"} 1.0'}},
)
