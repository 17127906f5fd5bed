"""The requests that are sent, and those that come from the model itself."""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from onnxserve.cli.remote import JSON, Remote, model_path
from onnxserve.cli.sizing.wording import counted
from onnxserve.config.extras import require_extra
from onnxserve.config.model_config import RERANK
from onnxserve.core.errors import CommandFailed, quoted

# Of what a file gives. More would only take time and memory.
MAX_REQUESTS, MAX_BYTES = 10_000, 128 * 2**20
MADE_UP = "the made-up request"
_TEXT = (
    "The parcel came two days late and the box was dented, but Maria at the Lisbon office "
    "sent a new one the same afternoon."
)
_QUERY, _RERANKED_TEXTS = "Was the damaged parcel replaced?", 4
_PICTURE_SIZE = (640, 480)
_LARGE_JSON_BYTES = 64 * 1024
_USE_YOUR_OWN = "Real ones may cost more or less: give some with --requests."
_MADE_UP_NOTE = f"The requests are made up. {_USE_YOUR_OWN}"


class Request(NamedTuple):
    path: str
    body: bytes
    label: str  # How a message names it.
    headers: Mapping[str, str] = JSON


class Workload(NamedTuple):
    """They are sent in turn, again and again."""

    requests: list[Request]
    origin: str  # Follows "Requests:".
    notes: tuple[str, ...] = ()


class Model(NamedTuple):
    name: str
    version: str  # Or a label. If it is empty, the server chooses, as it does for callers.
    metadata: dict[str, Any]

    def path(self, prefix: str, suffix: str = "") -> str:
        return model_path(prefix, self.name, self.version) + suffix

    @property
    def predict_path(self) -> str:
        return self.path("/v1", ":predict")

    @property
    def input_names(self) -> set[str]:
        return {each["name"] for each in self.metadata["signature"]["inputs"]}


def within_limits(requests: Iterable[Request]) -> list[Request]:
    kept, size_bytes = [], 0
    for request in requests:
        kept.append(request)
        size_bytes += len(request.body)
        if len(kept) == MAX_REQUESTS or size_bytes >= MAX_BYTES:
            break
    return kept


def from_samples(model: Model, samples: Sequence[Any]) -> Workload:
    requests = []
    for number, sample in enumerate(samples, 1):
        forms = {"instances", "inputs"} - model.input_names
        is_body = isinstance(sample, dict) and forms & sample.keys()
        body = json.dumps(sample if is_body else {"inputs": sample}, default=str)
        requests.append(Request(model.predict_path, body.encode(), f"sample {number}"))
    return Workload(requests, f"{counted(len(requests), 'sample')} from the model's config")


def made_up(model: Model, remote: Remote, may_have_samples: bool) -> Workload:
    """Only the metadata can show samples that are not on this machine, and it shows one."""
    metadata, label = model.metadata, MADE_UP
    if metadata["text"]["task"]:
        texts = {"query": _QUERY, "texts": [_TEXT] * _RERANKED_TEXTS}
        is_rerank = metadata["task"] == RERANK
        body = orjson.dumps(
            {"inputs": texts if is_rerank else _TEXT, "parameters": {"truncation": True}}
        )
        what = f"a query and {_RERANKED_TEXTS} texts" if is_rerank else "a text"
        origin = f"made up, {what} of {len(_TEXT.split())} words"
        return Workload([Request(model.path(""), body, label)], origin, (_MADE_UP_NOTE,))
    if "input" in metadata["image"]:
        origin = "made up, a JPEG picture of {} by {} pixels".format(*_PICTURE_SIZE)
        return Workload([_picture_request(model, _picture(), label)], origin, (_MADE_UP_NOTE,))
    if may_have_samples and (example := metadata["example"]):
        request = Request(model.predict_path, example["body"].encode(), "the model's example")
        note = f"The example is made up unless the config has `publish: [samples]`. {_USE_YOUR_OWN}"
        return Workload([request], "the example in the model's metadata", (note,))
    reply = remote.get_json(model.path("/ui/api", "/made-up-request"))
    if reply["unfilled"]:
        raise CommandFailed(
            f"no value can be made up for input {quoted(reply['unfilled'][0])}; "
            "give a request with --requests"
        )
    body = orjson.dumps(orjson.loads(reply["body"]))
    notes = [_MADE_UP_NOTE]
    if len(body) > _LARGE_JSON_BYTES:
        notes.append(
            "Tensors of this size cost far less raw than as JSON. An .npy file is sent raw."
        )
    origin = "made up to fit the model's inputs, as JSON"
    return Workload([Request(model.predict_path, body, label)], origin, tuple(notes))


def _picture_request(model: Model, content: bytes, label: str) -> Request:
    if model.metadata["task"]:
        return Request(model.path(""), content, label, {"content-type": "application/octet-stream"})
    inputs = {model.metadata["image"]["input"]: [{"b64": base64.b64encode(content).decode()}]}
    return Request(model.predict_path, orjson.dumps({"inputs": inputs}), label)


def _picture() -> bytes:
    """Blurred noise, which compresses about as well as a photograph."""
    require_extra("image", "PIL", "making up a picture, for want of --requests,")
    from PIL import Image

    coarse = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    Image.fromarray(coarse).resize(_PICTURE_SIZE).save(saved := io.BytesIO(), "JPEG", quality=85)
    return saved.getvalue()
