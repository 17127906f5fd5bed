"""Turns the lines of a payload log into requests for the model that is measured."""

import base64
import collections
import contextlib
import json
import re
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson
from google.protobuf.message import DecodeError

from onnxserve.cli.sizing.requests import MAX_REQUESTS, Model, Request, Workload
from onnxserve.cli.sizing.wording import counted
from onnxserve.core.errors import CommandFailed, quoted, quoted_list
from onnxserve.schemas.generated import open_inference_pb2 as v2_pb
from onnxserve.schemas.generated import prediction_service_pb2 as pb

_MEMBERS = {"model", "outcome", "transport", "path", "request", "request_encoding"}
# The others were the request's own fault, and would fail at any rate.
_REPLAYED_OUTCOMES = ("success", "overloaded", "deadline", "cancelled")
_REPLAYED_HEADERS = ("content-type", "accept", "inference-header-content-length")
_MODEL_IN_PATH = re.compile(r"/models/[^/:?]+(/(versions|labels)/[^/:?]+)?")
_VISIBLE_ASCII = re.compile("[ -~]*")


def is_log_line(document: Any) -> bool:
    return isinstance(document, dict) and document.keys() >= _MEMBERS


class PayloadLog:
    """Collects the lines of the model's name, or else those of the only model in the log."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._requests: dict[str, list[Request]] = collections.defaultdict(list)
        self._counts = collections.Counter[tuple[str, str]]()  # By model, and by what is notable.

    @property
    def own_count(self) -> int:
        return len(self._requests.get(self._model.name, ()))

    def add(self, line: dict[str, Any], label: str) -> None:
        kept = self._requests[name := str(line["model"])]
        is_of_use = name == self._model.name or len(self._requests) == 1
        if not is_of_use or len(kept) == MAX_REQUESTS:
            return
        if line["outcome"] not in _REPLAYED_OUTCOMES:
            self._counts[name, "failed"] += 1
            return
        try:
            kept.append(_request(line, label, self._model))
        except (ValueError, TypeError, LookupError, AttributeError, DecodeError):
            raise CommandFailed(f"{label} is not as a payload log writes it") from None
        self._counts[name, "grpc"] += line["transport"] == "grpc"

    def workload(self) -> Workload:
        names, own = list(self._requests), self._model.name
        if not names:
            raise CommandFailed("the payload log is empty")
        if own not in names and names[1:]:
            raise CommandFailed(
                f"the payload log has requests for {quoted_list(names)}, and none for "
                f"{quoted(own)}; serve the model under one of those names, with NAME=MODEL"
            )
        name = own if own in names else names[0]
        requests, notes = self._requests[name], []
        if not requests:
            raise CommandFailed(f"every request for {quoted(name)} in the payload log had failed")
        if count := self._counts[name, "failed"]:
            notes.append(
                f"Left out of the payload log: {counted(count, 'request')} that had failed."
            )
        if count := self._counts[name, "grpc"]:
            notes.append(
                f"Sent over REST, with the same tensors: {counted(count, 'gRPC request')}. "
                "The rate over gRPC may differ."
            )
        origin = f"{len(requests):,} that the payload log has for {quoted(name)}"
        return Workload(requests, origin, tuple(notes))


def _request(line: dict[str, Any], label: str, model: Model) -> Request:
    """Whatever model and version it named, it now names this one."""
    if line.get("sequence_id") and line.get("inputs", "null") != "null":
        # A step out of its order is refused, so each is sent as a sequence of its own.
        return Request(model.predict_path, f'{{"inputs":{line["inputs"]}}}'.encode(), label)
    is_text = line["request_encoding"] == "utf-8"
    body = line["request"].encode() if is_text else base64.b64decode(line["request"])
    logged = json.loads(line["request_headers"])
    headers = {name: logged[name] for name in _REPLAYED_HEADERS if name in logged}
    is_protobuf = re.search("protobuf|octet-stream", headers.get("content-type", ""))
    if line["transport"] == "grpc" and not line["path"].endswith("/Predict"):
        return _from_v2_message(v2_pb.ModelInferRequest.FromString(body), label, model)
    if line["transport"] == "grpc" or (is_protobuf and line.get("dialect") == "tensorproto"):
        message = pb.PredictRequest.FromString(body)
        message.model_name = message.model_version = ""
        headers = headers | {"content-type": "application/x-protobuf"}
        return Request(model.predict_path, message.SerializeToString(), label, headers)
    path = _path(line, model)
    if not all(map(_VISIBLE_ASCII.fullmatch, [path, *headers.values()])) or " " in path:
        raise ValueError
    return Request(
        path, body if line.get("dialect") == "v2" else _renamed(body, model), label, headers
    )


def _path(line: dict[str, Any], model: Model) -> str:
    path: str = line["path"]
    if _MODEL_IN_PATH.search(path):
        return _MODEL_IN_PATH.sub(lambda _: model.path(""), path, count=1)
    if path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank"):  # Their bodies name the model.
        return path
    if line["dialect"] == "text":
        return model.path("", path)
    return {"task": model.path(""), "v2": model.path("/v2", "/infer")}.get(
        line["dialect"], model.predict_path
    )


def _renamed(body: bytes, model: Model) -> bytes:
    wanted = dict.fromkeys(("model", "model_name", "modelName"), model.name)
    wanted |= dict.fromkeys(("model_version", "modelVersion"), "")
    with contextlib.suppress(ValueError):
        document = json.loads(body) if b'"model' in body else {}
        keys = document.keys() & wanted.keys() if isinstance(document, dict) else ()
        if changed := {key: wanted[key] for key in keys if document[key] != wanted[key]}:
            return json.dumps(document | changed).encode()
    return body


def _from_v2_message(message: v2_pb.ModelInferRequest, label: str, model: Model) -> Request:
    """As the protocol's binary form over REST, which takes the same raw bytes."""
    inputs, raws = [], list(message.raw_input_contents)
    for index, tensor in enumerate(message.inputs):
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        if not message.raw_input_contents:
            values = [each for _, field in tensor.contents.ListFields() for each in field]
            raws.append(_raw(values, tensor.datatype))
        inputs.append(entry | {"parameters": {"binary_data_size": len(raws[index])}})
    head = {"inputs": inputs, "parameters": {"binary_data_output": True}}
    outputs = [
        {"name": each.name, "parameters": _plain(each.parameters)} for each in message.outputs
    ]
    text = orjson.dumps(head | ({"outputs": outputs} if outputs else {}))
    headers = {"inference-header-content-length": str(len(text))}
    return Request(model.path("/v2", "/infer"), b"".join([text, *raws]), label, headers)


def _raw(values: Iterable[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(each)) + each for each in values)
    return np.array(values, datatype.lower().replace("fp", "float")).tobytes()


def _plain(parameters: Any) -> dict[str, Any]:
    return {name: value for name, each in parameters.items() for _, value in each.ListFields()}
