"""A client of the column form. It learns output types from metadata, as a user's would."""

import json

import numpy as np
import pytest
from onnx import helper

from support.refusals import checked
from support.server import model_path


def strict_json(text):
    return json.loads(text, parse_constant=lambda token: pytest.fail(f"{token} is not JSON"))


def to_lists(value):
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "iubO":
            with np.errstate(invalid="ignore"):
                value = value.astype(np.float64 if "float" in value.dtype.name else np.int64)
        return value.tolist()
    return list(map(to_lists, value)) if isinstance(value, list) else value


def from_lists(nested, dtype):
    """Floats go through float64, as they do for most readers of JSON."""
    if "float" in dtype.name:
        return np.array(nested, object).astype(np.float64).astype(dtype)
    return np.array(nested, dtype)


class PlainJson:
    is_json = True

    def __init__(self, server):
        self.server = server

    def carries(self, value):
        """Nested lists cannot show the sizes that follow an empty axis."""
        if isinstance(value, list):
            return all(map(self.carries, value))
        return not (isinstance(value, np.ndarray) and 0 in value.shape[:-1])

    def infer(self, model, inputs, outputs=(), version=""):
        path = model_path("/v1", model, version)
        body = {"inputs": {name: to_lists(value) for name, value in inputs.items()}}
        body |= {"output_filter": outputs} if outputs else {}
        reply = checked(self.server.http.post(f"{path}:predict", content=json.dumps(body)))
        found = strict_json(reply.content)["outputs"]
        signature = self.server.http.get(f"{path}/metadata").json()["signature"]
        infos = [info for info in signature["outputs"] if not outputs or info["name"] in outputs]
        found = found if len(infos) > 1 else {infos[0]["name"]: found}
        assert len(found) == len(infos)
        return {info["name"]: _output(found[info["name"]], info) for info in infos}


def _output(item, info):
    dtype = helper.tensor_dtype_to_np_dtype(info["data_type"])
    if item is None:
        return None
    if "sequence<" in info["type"]:
        return [from_lists(member, dtype) for member in item]
    if "labels" in info and isinstance(item[0], dict):
        item = [[row[str(label)] for label in info["labels"]] for row in item]
    return from_lists(item, dtype)
