"""Many callers at once, with distinct data, mixed dialects, bad requests and cancellations."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from support import v2
from support.clients import CLIENTS
from support.refusals import refused
from support.stubs import InferenceStub

CALLERS = 64


def assert_each_gets_its_own_answer(server, model, session, make_inputs, spoil, count):
    """`spoil` turns a request into one that passes the signature's check and fails in the graph."""
    names = list(CLIENTS)
    assert server.http and server.channel

    def call(number):
        inputs, client = (
            make_inputs(np.random.default_rng(number)),
            CLIENTS[names[number % len(names)]](server),
        )
        if number % 11 == 0:
            with refused(400, "rejected the request"):
                client.infer(model, spoil(inputs))
        elif number % 13 == 0:
            InferenceStub(server.channel).ModelInfer.future(v2.grpc_request(model, inputs)).cancel()
        else:
            actual = client.infer(model, inputs)
            for output, expected in zip(
                session.get_outputs(), session.run(None, inputs), strict=True
            ):
                np.testing.assert_allclose(
                    actual[output.name], expected, rtol=1e-4, atol=1e-4, strict=True
                )

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(call, range(count)))
    (found,) = server.http.get(f"/v2/models/{model}/stats").json()["model_stats"]
    assert found["execution_count"] < found["inference_stats"]["success"]["count"]
