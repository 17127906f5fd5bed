"""The same inputs as a body in each REST format: its path's end, its bytes and its headers."""

import csv
import io
import json

import numpy as np
from google.protobuf import json_format

from support import tensorproto, v2

PREDICT, INFER = "/v1/models/{}:predict", "/v2/models/{}/infer"


def v2_document(inputs, **members):
    tensors = [v2.described(n, array) | {"data": array.tolist()} for n, array in inputs.items()]
    return {"inputs": tensors, **members}


def tensorproto_document(inputs, raw=False):
    return json_format.MessageToDict(tensorproto.to_request(inputs, raw=raw))


def rows_document(inputs):
    rows = zip(*(array.tolist() for array in inputs.values()), strict=True)
    return {"instances": [dict(zip(inputs, row, strict=True)) for row in rows]}


def columns_document(inputs):
    return {"inputs": {name: array.tolist() for name, array in inputs.items()}}


def split_document(inputs):
    rows = [list(row.values()) for row in rows_document(inputs)["instances"]]
    return {"dataframe_split": {"columns": list(inputs), "data": rows}}


def records_document(inputs):
    return {"dataframe_records": rows_document(inputs)["instances"]}


def csv_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def _csv(inputs, _):
    """The inputs must be in the model's order."""
    table = np.hstack([array.astype(object).reshape(len(array), -1) for array in inputs.values()])
    return PREDICT, csv_text(table.tolist()).encode(), {"content-type": "text/csv"}


def _json(path, write):
    return lambda inputs, _: (path, json.dumps(write(inputs)).encode(), {})


def _v2_json(inputs, request_id):
    return INFER, json.dumps(v2_document(inputs, id=request_id)).encode(), {}


def _v2_binary(inputs, request_id):
    blobs = [v2.to_raw(array) for array in inputs.values()]
    tensors = [
        v2.described(*pair) | {"parameters": {"binary_data_size": len(blob)}}
        for pair, blob in zip(inputs.items(), blobs, strict=True)
    ]
    document = {"id": request_id, "inputs": tensors, "parameters": {"binary_data_output": True}}
    text = json.dumps(document).encode()
    return INFER, b"".join([text, *blobs]), {v2.LENGTH_HEADER.lower(): str(len(text))}


def _protobuf(raw):
    def write(inputs, _):
        body = tensorproto.to_request(inputs, raw=raw).SerializeToString()
        return PREDICT, body, {"content-type": "application/x-protobuf"}

    return write


def _tensorproto_json(raw):
    def write(inputs, _):
        body = json.dumps(tensorproto_document(inputs, raw)).encode()
        return PREDICT, body, {"content-type": "application/json"}

    return write


# Each takes the inputs, and an id for the formats that have one.
FORMATS = {
    "v2-json": _v2_json,
    "v2-binary": _v2_binary,
    "rows": _json(PREDICT, rows_document),
    "columns": _json(PREDICT, columns_document),
    "dataframe-split": _json(PREDICT, split_document),
    "dataframe-records": _json(PREDICT, records_document),
    "csv": _csv,
    "tensorproto-json-raw": _tensorproto_json(True),
    "tensorproto-json-typed": _tensorproto_json(False),
    "tensorproto-binary-raw": _protobuf(True),
    "tensorproto-binary-typed": _protobuf(False),
}
