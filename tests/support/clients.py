"""One client for each dialect and transport, all with the same `infer`."""

import functools

from google.protobuf import json_format

from support import tensorproto
from support.plain_json import PlainJson
from support.refusals import Refused, grpc_refusals
from support.server import model_path
from support.stubs import PredictionStub, pb
from support.v2 import V2Grpc, V2Rest, V2Stream


def post_legacy(server, path, content, content_type="application/json"):
    """Returns the reply's body, or raises what the old server's error body says."""
    reply = server.http.post(path, content=content, headers={"content-type": content_type})
    if reply.status_code != 200:
        assert reply.json()["error_code"] == reply.status_code
        raise Refused(reply.status_code, reply.json()["error_message"])
    return reply.content


class TensorProtoClient:
    is_json = False

    def __init__(self, server, raw):
        self.server = server
        self.raw = raw

    def carries(self, value):
        return True

    def infer(self, model, inputs, outputs=(), version=""):
        request = tensorproto.to_request(inputs, outputs, raw=self.raw)
        return tensorproto.from_reply(self.send(model, request, version))


class TensorProtoGrpc(TensorProtoClient):
    def send(self, model, request, version=""):
        request.model_name, request.model_version = model, version
        with grpc_refusals():
            return PredictionStub(self.server.channel).Predict(request, timeout=60)


class TensorProtoBinary(TensorProtoClient):
    def send(self, model, request, version=""):
        path = model_path("/v1", model, version) + ":predict"
        body = post_legacy(self.server, path, request.SerializeToString(), "application/x-protobuf")
        return pb.PredictResponse.FromString(body)


class TensorProtoJson(TensorProtoClient):
    is_json = True

    def send(self, model, request, version=""):
        path = model_path("/v1", model, version) + ":predict"
        body = post_legacy(self.server, path, json_format.MessageToJson(request, indent=None))
        return json_format.Parse(body, pb.PredictResponse())


_TENSORPROTO_CLIENTS = {
    f"tensorproto-{name}-{'raw' if raw else 'typed'}": functools.partial(kind, raw=raw)
    for name, kind in (
        ("grpc", TensorProtoGrpc),
        ("binary", TensorProtoBinary),
        ("json", TensorProtoJson),
    )
    for raw in (True, False)
}
CLIENTS = _TENSORPROTO_CLIENTS | {
    "plain-json": PlainJson,
    "v2-rest-json": functools.partial(V2Rest, raw=False),
    "v2-rest-binary": functools.partial(V2Rest, raw=True),
    "v2-grpc-raw": functools.partial(V2Grpc, raw=True),
    "v2-grpc-typed": functools.partial(V2Grpc, raw=False),
    "v2-grpc-stream": functools.partial(V2Stream, raw=True),
}
