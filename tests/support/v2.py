"""Clients of the Open Inference Protocol, written from its description."""

import json
import struct

import ml_dtypes
import numpy as np

from support.plain_json import from_lists, strict_json, to_lists
from support.refusals import Refused, checked, grpc_refusals
from support.server import model_path
from support.stubs import InferenceStub, v2_pb
from support.tensorproto import byte_strings

LENGTH_HEADER = "Inference-Header-Content-Length"
DTYPES = {
    datatype: np.dtype(name)
    for datatype, name in {
        **{f"{u}INT{bits}": f"{u.lower()}int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)},
        **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": ml_dtypes.bfloat16,
        "BOOL": bool,
        "BYTES": object,
    }.items()
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{
        name: f"{name.lower()}_contents"
        for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")
    },
}


def to_raw(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(each)) + each for each in byte_strings(array))


def from_raw(raw, datatype, shape):
    if datatype != "BYTES":
        return np.frombuffer(raw, DTYPES[datatype]).reshape(shape)
    texts, at = [], 0
    while at < len(raw):
        (size,) = struct.unpack_from("<I", raw, at)
        texts.append(raw[at + 4 : at + 4 + size].decode())
        at += 4 + size
    return np.array(texts, object).reshape(shape)


def described(name, array):
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": list(array.shape)}


def post_infer(server, model, document, binary=b"", version=""):
    text = json.dumps(document).encode()
    headers = {LENGTH_HEADER: str(len(text))} if binary else {}
    path = model_path("/v2", model, version) + "/infer"
    return checked(server.http.post(path, content=text + binary, headers=headers))


def rest_outputs(reply):
    at = int(reply.headers.get(LENGTH_HEADER, len(reply.content)))
    outputs = {}
    for each in strict_json(reply.content[:at])["outputs"]:
        if "data" in each:
            array = from_lists(each["data"], DTYPES[each["datatype"]]).reshape(each["shape"])
        else:
            start, at = at, at + each["parameters"]["binary_data_size"]
            array = from_raw(reply.content[start:at], each["datatype"], each["shape"])
        outputs[each["name"]] = array
    assert at == len(reply.content)
    return outputs


def grpc_request(model, inputs, outputs=(), raw=True, **fields):
    request = v2_pb.ModelInferRequest(
        model_name=model, outputs=[{"name": n} for n in outputs], **fields
    )
    for name, array in inputs.items():
        tensor = request.inputs.add(**described(name, array))
        if raw:
            request.raw_input_contents.append(to_raw(array))
        else:
            items = [
                each.encode() if isinstance(each, str) else each for each in array.ravel().tolist()
            ]
            getattr(tensor.contents, _CONTENTS[tensor.datatype]).extend(items)
    return request


def grpc_outputs(reply):
    pairs = zip(reply.outputs, reply.raw_output_contents, strict=True)
    return {each.name: from_raw(raw, each.datatype, list(each.shape)) for each, raw in pairs}


class V2Client:
    is_json = False

    def __init__(self, server, raw):
        self.server = server
        self.raw = raw

    def carries(self, value):
        return isinstance(value, np.ndarray) and value.dtype in DATATYPES


class V2Rest(V2Client):
    @property
    def is_json(self):
        return not self.raw

    def infer(self, model, inputs, outputs=(), version=""):
        blobs = [to_raw(array) for array in inputs.values()] if self.raw else []
        tensors = [described(name, array) for name, array in inputs.items()]
        for index, (tensor, array) in enumerate(zip(tensors, inputs.values(), strict=True)):
            if self.raw:
                tensor["parameters"] = {"binary_data_size": len(blobs[index])}
            else:
                tensor["data"] = to_lists(array)
        document = {
            "inputs": tensors,
            "outputs": [{"name": name} for name in outputs],
            "parameters": {"binary_data_output": self.raw},
        }
        return rest_outputs(post_infer(self.server, model, document, b"".join(blobs), version))


class V2Grpc(V2Client):
    def infer(self, model, inputs, outputs=(), version=""):
        raw = self.raw or any(DATATYPES[each.dtype] not in _CONTENTS for each in inputs.values())
        with grpc_refusals():
            return grpc_outputs(
                self.send(grpc_request(model, inputs, outputs, raw, model_version=version))
            )

    def send(self, request):
        return InferenceStub(self.server.channel).ModelInfer(request, timeout=60)


class V2Stream(V2Grpc):
    def send(self, request):
        (reply,) = InferenceStub(self.server.channel).ModelStreamInfer(iter([request]), timeout=60)
        if reply.error_message:
            raise Refused(None, reply.error_message)
        return reply.infer_response
