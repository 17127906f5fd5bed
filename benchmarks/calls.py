"""One request in each wire format, with the way to read the first output from its reply."""

import contextlib
import http.client
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import grpc
import numpy as np

from harness import Running
from onnxserve.schemas.generated import open_inference_pb2 as v2
from onnxserve.schemas.generated import prediction_service_pb2 as pb

Inputs = Mapping[str, np.ndarray]

JSON_LENGTH = "inference-header-content-length"
_DATATYPES = {"float32": "FP32", "int64": "INT64"}
_JSON = {"content-type": "application/json"}
_UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


@dataclass(frozen=True)
class Call:
    path: str
    body: bytes
    read: Callable[[bytes], object]
    headers: Mapping[str, str] = field(default_factory=_JSON.copy)
    is_grpc: bool = False

    @contextlib.contextmanager
    def sender(self, server: Running) -> Iterator[Callable[[], bytes]]:
        """Apart from `send`, so that setting a client up need not be timed."""
        if self.is_grpc:
            with grpc.insecure_channel(server.grpc_address, _UNLIMITED) as channel:
                grpc.channel_ready_future(channel).result(timeout=60)
                yield lambda: channel.unary_unary(self.path)(self.body, timeout=120)
            return
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)

        def post() -> bytes:
            connection.request("POST", self.path, self.body, dict(self.headers))
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"{self.path} gave {reply.status}: {reply.read()[:500]}")
            return reply.read()

        with contextlib.closing(connection):
            yield post

    def send(self, server: Running) -> bytes:
        with self.sender(server) as send:
            return send()

    def check(self, server: Running, expected: np.ndarray) -> None:
        answer = np.ravel(self.read(self.send(server)))
        np.testing.assert_allclose(answer, expected.ravel(), rtol=1e-4, atol=1e-5)


def v2_json(model: str, inputs: Inputs) -> Call:
    tensors = [_described(name, each) | {"data": _numbers(each)} for name, each in inputs.items()]
    body = json.dumps({"inputs": tensors}).encode()
    return Call(f"/v2/models/{model}/infer", body, lambda b: json.loads(b)["outputs"][0]["data"])


def v2_binary(model: str, inputs: Inputs, timeout_s: float = 0) -> Call:
    tensors = [
        _described(name, each) | {"parameters": {"binary_data_size": each.nbytes}}
        for name, each in inputs.items()
    ]
    parameters = {"binary_data_output": True}
    if timeout_s:
        parameters["timeout"] = round(timeout_s * 1e6)
    text = json.dumps({"inputs": tensors, "parameters": parameters}).encode()

    def read(reply: bytes) -> np.ndarray:
        _, json_bytes = json.JSONDecoder().raw_decode(reply.decode("latin-1"))
        return np.frombuffer(reply[json_bytes:], np.float32)

    body = b"".join([text, *(each.tobytes() for each in inputs.values())])
    headers = {"content-type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    return Call(f"/v2/models/{model}/infer", body, read, headers)


def v2_grpc(model: str, inputs: Inputs) -> Call:
    request = v2.ModelInferRequest(
        model_name=model,
        inputs=[_described(name, each) for name, each in inputs.items()],
        raw_input_contents=[each.tobytes() for each in inputs.values()],
    )

    def read(reply: bytes) -> object:
        message = v2.ModelInferResponse.FromString(reply)
        if message.raw_output_contents:
            return np.frombuffer(message.raw_output_contents[0], np.float32)
        return list(message.outputs[0].contents.fp32_contents)

    path = "/inference.GRPCInferenceService/ModelInfer"
    return Call(path, request.SerializeToString(), read, {}, is_grpc=True)


def tensorproto_json(model: str, inputs: Inputs) -> Call:
    tensors = {
        name: {"dims": each.shape, "dataType": 1, "floatData": _numbers(each)}
        for name, each in inputs.items()
    }
    return Call(
        f"/v1/models/{model}:predict",
        json.dumps({"inputs": tensors}).encode(),
        lambda reply: json.loads(reply)["outputs"].popitem()[1]["floatData"],
    )


def tensorproto_binary(model: str, inputs: Inputs) -> Call:
    tensors = {
        name: {"dims": each.shape, "raw_data": each.tobytes()} for name, each in inputs.items()
    }

    def read(reply: bytes) -> np.ndarray:
        (output,) = pb.PredictResponse.FromString(reply).outputs.values()
        return np.frombuffer(output.raw_data, np.float32)

    body = pb.PredictRequest(inputs=tensors).SerializeToString()
    return Call(
        f"/v1/models/{model}:predict", body, read, {"content-type": "application/x-protobuf"}
    )


def plain_json(model: str, inputs: Inputs) -> Call:
    (rows,) = inputs.values()
    body = json.dumps({"instances": rows.tolist()}).encode()
    return Call(f"/v1/models/{model}:predict", body, lambda reply: json.loads(reply)["predictions"])


def embeddings(model: str, text: str) -> Call:
    body = json.dumps({"model": model, "input": text}).encode()
    return Call("/v1/embeddings", body, lambda reply: json.loads(reply)["data"][0]["embedding"])


def _described(name: str, array: np.ndarray) -> dict:
    return {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}


def _numbers(array: np.ndarray) -> list:
    return array.ravel().tolist()
