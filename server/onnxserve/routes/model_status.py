"""The routes under `/v1/models` that list and describe models, in TensorFlow Serving's forms."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import orjson

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.control.messages import AVAILABLE, State, VersionStatus
from onnxserve.control.public_text import public_reason, without_paths
from onnxserve.core.sequences import ONE_STEP_HEADERS
from onnxserve.flow.request import Reply
from onnxserve.models.info import ModelInfo
from onnxserve.routes.model_paths import model_of, model_paths
from onnxserve.routes.openapi import v1 as openapi
from onnxserve.routes.service import Service
from onnxserve.routes.value_info import value_info
from onnxserve.transports.endpoints import HttpRequest, HttpRoute

_STATE_NAMES = {
    State.LOADING: "LOADING",
    State.READY: "AVAILABLE",
    State.STANDBY: "AVAILABLE",
    State.FAILED: "END",
    State.UNLOADED: "END",
}
_TAKEN_KINDS = {"text": "text", "pictures": "image"}  # As the keys that hold their settings.
_MAX_LISTED_CATEGORIES = 1000
_TENSORFLOW_TYPE_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}


def model_status_routes(service: Service) -> list[HttpRoute]:
    async def names(_: HttpRequest) -> Reply:
        ready = service.model_names()
        listed = {"models": ready, "object": "list", "data": list(map(_openai_model, ready))}
        return Reply(orjson.dumps(listed))

    async def status(request: HttpRequest) -> Reply:
        return Reply(orjson.dumps(_status_body(service.model_statuses(*model_of(request)))))

    async def metadata(request: HttpRequest) -> Reply:
        return Reply(orjson.dumps(_metadata_body(await service.loaded_info(*model_of(request)))))

    return [
        HttpRoute("GET", "/v1/models", names, plain_error_body, openapi.MODEL_NAMES),
        *(
            HttpRoute("GET", path, status, plain_error_body, openapi.MODEL_STATUS)
            for path in model_paths("/v1")
        ),
        *(
            HttpRoute("GET", path, metadata, plain_error_body, openapi.MODEL_METADATA)
            for path in model_paths("/v1", "/metadata")
        ),
    ]


def _openai_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "onnxserve"}


def _status_body(statuses: list[VersionStatus]) -> dict[str, Any]:
    return {
        **_openai_model(statuses[0].name),
        "name": statuses[0].name,
        "ready": any(status.state in AVAILABLE for status in statuses),
        "model_version_status": [
            {
                "version": str(status.version),
                "state": _STATE_NAMES[status.state],
                "status": {
                    "error_code": "UNKNOWN" if _problem(status) else "OK",
                    "error_message": _problem(status),
                },
            }
            for status in statuses
        ],
    }


def _problem(status: VersionStatus) -> str:
    return "" if status.state is State.UNLOADED else status.reason


def _metadata_body(info: ModelInfo) -> dict[str, Any]:
    inputs = [value_info(spec) for spec in info.signature.inputs.values()]
    outputs = [value_info(spec) for spec in info.signature.outputs.values()]
    example = info.public_example
    example_headers = {"headers": ONE_STEP_HEADERS} if info.has_state else {}
    serving_default = {
        "inputs": _tensorflow_tensors(inputs),
        "outputs": _tensorflow_tensors(outputs),
        "method_name": "tensorflow/serving/predict",
    }
    return {
        "model_spec": {"name": info.name, "signature_name": "", "version": str(info.version)},
        "metadata": {"signature_def": {"signature_def": {"serving_default": serving_default}}},
        "kind": info.config.kind,
        "fingerprint": info.fingerprint,
        "signature": {"inputs": inputs, "outputs": outputs},
        "aliases": info.signature.aliases,
        "defaults": sorted(info.signature.defaults),
        "categories": [
            {"input": name, "column": place, "values": values}
            for (name, place), values in info.published_categories.items()
            if len(values) <= _MAX_LISTED_CATEGORIES
        ],
        "properties": info.properties,
        "session": without_paths(dict(info.session)),
        "batching": dataclasses.asdict(info.batching)
        | {"reason": public_reason(info.batching.reason)},
        "placement": {"kind": info.placement.kind, "reason": info.placement.reason},
        "has_state": info.has_state,
        "state": info.state,
        "task": info.task.name,
        "takes": _TAKEN_KINDS.get(info.task.takes),
        "text": _settings(info, "text"),
        "image": _settings(info, "pictures"),
        "example": example and {"path": example[0], "body": example[1], **example_headers},
    }


def _settings(info: ModelInfo, takes: str) -> dict[str, Any]:
    if info.task.takes in (takes, ""):
        return info.task.described()
    return {"task": None, "reason": f"its input is {info.task.takes}"}


def _tensorflow_tensors(infos: Iterable[dict[str, Any]]) -> dict[str, Any]:
    tensors = {}
    for info in infos:
        if info["kind"] == "tensor":
            dtype = _TENSORFLOW_TYPE_NAMES.get(info["element_type"], info["element_type"].upper())
            dim = [{"size": str(each["size"]), "name": each["name"]} for each in info["shape"]]
            shape = {"dim": dim, "unknown_rank": info["unknown_rank"]}
        else:
            dtype, shape = "VARIANT", {"dim": [], "unknown_rank": True}
        tensors[info["name"]] = {
            "dtype": f"DT_{dtype}",
            "tensor_shape": shape,
            "name": info["name"],
        }
    return tensors
