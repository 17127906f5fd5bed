"""What each method sends, and how its reply is read. Nothing is sent from here."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from onnxserve_client import _metadata
from onnxserve_client._errors import ServerError
from onnxserve_client._generated import prediction_service_pb2 as pb
from onnxserve_client._sequence import SequenceStep
from onnxserve_client._task_inputs import TaskInput, write_task_body
from onnxserve_client._values import Input, read_outputs, write_inputs

T = TypeVar("T")

_SERVICE = "/onnxruntime.server.PredictionService"


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    path: str  # A route, or a gRPC method.
    body: bytes | None  # None makes it a GET.
    read: Callable[[bytes], T]
    content_type: str = "application/x-protobuf"
    headers: Mapping[str, str] = field(default_factory=dict)
    is_repeatable: bool = True  # A step of a sequence that has no number would count twice.

    def routed_by(self, key: str | None) -> "Call[T]":
        if key is None:
            return self
        if not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise ValueError(f"routing_key is {key!r}; expected ASCII text without outer spaces")
        return replace(self, headers={**self.headers, "x-routing-key": key})

    def result(self, reply: bytes) -> T:
        try:
            return self.read(reply)
        except (DecodeError, KeyError, TypeError, ValueError) as error:
            raise ServerError(f"the reply to {self.path} is not onnxserve's: {error!r}") from error


def predict(
    is_grpc: bool,
    model: str,
    inputs: Mapping[str, Input],
    outputs: Iterable[str],
    version: int | str | None,
    sequence: SequenceStep | None,
) -> Call[dict[str, Any]]:
    request = pb.PredictRequest(
        model_name=model, model_version=_version_text(version), output_filter=_listed(outputs)
    )
    write_inputs(request, inputs)
    path = f"{_SERVICE}/Predict" if is_grpc else f"{_model_path(model, version)}:predict"
    headers = sequence.headers() if sequence else {}
    is_repeatable = sequence is None or bool(sequence.number)
    body = request.SerializeToString()
    return Call(path, body, _read_prediction, headers=headers, is_repeatable=is_repeatable)


def metadata(is_grpc: bool, model: str, version: int | str | None) -> Call[_metadata.ModelMetadata]:
    if not is_grpc:
        return Call(f"{_model_path(model, version)}/metadata", None, _metadata.from_json)
    request = pb.GetModelMetadataRequest(model_name=model, model_version=_version_text(version))
    body = request.SerializeToString()
    return Call(f"{_SERVICE}/GetModelMetadata", body, _metadata.from_protobuf)


def embed(
    is_grpc: bool,
    model: str,
    texts: Iterable[str],
    truncate: bool | None,
    version: int | str | None,
) -> Call[NDArray[np.float32]]:
    if is_grpc:
        raise ValueError("embeddings are served over REST; use the server's http:// address")
    document = {
        "model": model if version is None else f"{model}:{version}",
        "input": _listed(texts),
        "truncate": truncate,
        "encoding_format": "base64",
    }
    body = json.dumps(document).encode()
    return Call("/v1/embeddings", body, _read_embeddings, "application/json")


def task(
    is_grpc: bool,
    model: str,
    inputs: TaskInput,
    parameters: Mapping[str, Any],
    version: int | str | None,
) -> Call[Any]:
    if is_grpc:
        raise ValueError(
            "tasks are served over REST; make a client with the server's http:// address, such as "
            "http://localhost:8001. Over gRPC, predict() takes a picture's bytes and gives tensors"
        )
    body = write_task_body(inputs, parameters)
    path = _model_path(model, version).removeprefix("/v1")
    return Call(path, body.content, body.answer, body.content_type)


def _read_prediction(body: bytes) -> dict[str, Any]:
    # A protobuf map has no order, and one that changes between runs is a nuisance.
    return dict(sorted(read_outputs(pb.PredictResponse.FromString(body)).items()))


def _read_embeddings(body: bytes) -> NDArray[np.float32]:
    rows = [base64.b64decode(row["embedding"]) for row in json.loads(body)["data"]]
    return np.array([np.frombuffer(row, "<f4") for row in rows], np.float32)


def _listed(texts: Iterable[str]) -> list[str]:
    """A lone string is one item, not its letters."""
    return [texts] if isinstance(texts, str) else list(texts)


def _version_text(version: int | str | None) -> str:
    return "" if version is None else str(version)


def _model_path(model: str, version: int | str | None) -> str:
    path = f"/v1/models/{quote(model, safe='')}"
    kind = "labels" if str(version)[:1].isalpha() else "versions"
    return path if version is None else f"{path}/{kind}/{quote(str(version), safe='')}"
