"""Folders of ensembles and Python models."""

import json
import textwrap

import numpy as np

from support import stubs, v2, zoo
from support.folders import write

ROW = "float32[batch, 3]"
X_TO_Y = {"inputs": {"x": ROW}, "outputs": {"y": ROW}}


def put_config(folder, **config):
    write(folder / "config.yaml", json.dumps(config))


def put_chain(folder, *models, **config):
    """An ensemble that takes `x` through each model's `x` and `y`."""
    names = ["x", *(f"t{at}" for at in range(1, len(models))), "y"]
    steps = [
        {"model": model, "inputs": {"x": names[at]}, "outputs": {"y": names[at + 1]}}
        for at, model in enumerate(models)
    ]
    put_config(folder, **X_TO_Y | {"ensemble": steps} | config)


def put_code(folder, code, **config):
    write(folder / "model.py", textwrap.dedent(code))
    put_config(folder, **X_TO_Y | config)


def scaling(factor):
    graph = f"g (float[n, 3] x) => (float[n, 3] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    return zoo.from_text(graph).SerializeToString()


def post(server, model, x, **options):
    return server.http.post(f"/v1/models/{model}:predict", json={"inputs": {"x": x}}, **options)


def answer(server, model, first=1):
    """The first number of the output for a row that begins so; or the status and the error."""
    reply = post(server, model, [[first, 0, 0]])
    if reply.is_success:
        return reply.json()["outputs"][0][0]
    return reply.status_code, reply.json()["error"]


def in_one_stream(server, model, firsts):
    """They arrive together, and so go as groups. Each gives its first number, or its error."""
    requests = [
        v2.grpc_request(model, {"x": np.float32([[first, 0, 0]])}, id=str(at))
        for at, first in enumerate(firsts)
    ]
    replies = stubs.InferenceStub(server.channel).ModelStreamInfer(iter(requests), timeout=60)
    found = {
        int(each.infer_response.id): each.error_message
        or v2.grpc_outputs(each.infer_response)["y"][0, 0]
        for each in replies
    }
    return [found[at] for at in range(len(firsts))]
