"""What `compare.py` times: for each work, its requests, who takes part, and the targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import calls
import workloads

OURS = "onnxserve"
H2CORN = "onnxserve, h2corn"
NO_SHORTCUT = "onnxserve, no shortcut"
TENSORPROTO = "onnxserve, TensorProto"
PLAIN_JSON = "onnxserve, plain JSON"
TRITON = "pip Triton"
MLSERVER = "MLServer"
FASTAPI = "FastAPI route"
EMPTY_GRPCIO = "grpcio, empty handler"
DIRECT = "onnxruntime directly"

MakeCall = Callable[[str, calls.Inputs], calls.Call]


class Target(NamedTuple):
    """`ours` should reach `ratio` times the rate of `other`."""

    ours: str
    ratio: float
    other: str


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    requests: Sequence[calls.Inputs | str]  # Callers draw from them at random.
    make_call: MakeCall
    callers: int
    seconds: float
    entrants: Sequence[str]
    targets: Sequence[Target]
    dialects: Mapping[str, MakeCall] = field(default_factory=dict)  # More entrants, on our server.


_TINY, _IMAGE = [workloads.tiny_inputs()], [workloads.image_inputs()]
SENTENCES = [workloads.minilm_inputs(tokens) for tokens in range(6, 25)]
_TEXTS = [workloads.sentence(tokens) for tokens in range(6, 25)]
_JSON_DIALECTS = {TENSORPROTO: calls.tensorproto_json, PLAIN_JSON: calls.plain_json}
_NEAR_V2 = [Target(TENSORPROTO, 0.85, OURS), Target(PLAIN_JSON, 0.85, OURS)]

# fmt: off
WORKS = {
    "tiny": Work(
        "Tiny, JSON, 32 callers", "tiny", _TINY, calls.v2_json, 32, 0.4,
        [OURS, TRITON, NO_SHORTCUT, MLSERVER, FASTAPI, DIRECT],
        [Target(OURS, 2.2, TRITON), *_NEAR_V2], _JSON_DIALECTS),
    "tiny-alone": Work(
        "Tiny, JSON, one caller", "tiny", _TINY, calls.v2_json, 1, 0.4,
        [OURS, TRITON, NO_SHORTCUT, MLSERVER, FASTAPI],
        [Target(OURS, 2, TRITON)]),
    "image": Work(
        "Image, binary REST, 8 callers", "image", _IMAGE, calls.v2_binary, 8, 0.5,
        [OURS, TRITON, FASTAPI, DIRECT],
        [Target(OURS, 2, TRITON), _NEAR_V2[0]], {TENSORPROTO: calls.tensorproto_binary}),
    "image-json": Work(
        "Image, JSON, 2 callers", "image", _IMAGE, calls.v2_json, 2, 0.8,
        [OURS, TRITON, MLSERVER, FASTAPI],
        [Target(OURS, 2.5, TRITON), *_NEAR_V2], _JSON_DIALECTS),
    "tiny-grpc": Work(
        "Tiny, gRPC, 32 callers", "tiny", _TINY, calls.v2_grpc, 32, 0.4,
        [H2CORN, TRITON, OURS, EMPTY_GRPCIO, MLSERVER],
        [Target(OURS, 0.8, EMPTY_GRPCIO), Target(H2CORN, 1, TRITON), Target(H2CORN, 2, OURS)]),
    "image-grpc": Work(
        "Image, gRPC, 8 callers", "image", _IMAGE, calls.v2_grpc, 8, 0.5,
        [H2CORN, TRITON, OURS, EMPTY_GRPCIO],
        [Target(H2CORN, 0.9, TRITON)]),
    "minilm": Work(
        "MiniLM, 6 to 24 tokens, 32 callers", "minilm", SENTENCES, calls.v2_binary, 32, 1,
        [OURS, DIRECT, TRITON, FASTAPI],
        [Target(OURS, 1.2, DIRECT)]),
    "embeddings": Work(
        "Embeddings of short sentences, 32 callers", "embedder", _TEXTS, calls.embeddings, 32, 1,
        [OURS, FASTAPI],
        [Target(OURS, 1.2, FASTAPI)]),
    "resnet": Work(
        "ResNet-18, binary REST, 8 callers", "resnet", _IMAGE * 2, calls.v2_binary, 8, 0.8,
        [OURS, DIRECT, TRITON, FASTAPI],
        [Target(OURS, 0.95, DIRECT)]),
}
# fmt: on
