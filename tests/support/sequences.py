"""Sends steps of sequences."""

import itertools

from support import v2
from support.refusals import checked
from support.stubs import InferenceStub

KEY = "first"
METADATA = [("authorization", f"Bearer {KEY}")]
new_id = itertools.count(1000).__next__


def headers(sequence_id, start=False, end=False, number=0):
    given = {"id": sequence_id, "start": start, "end": end, "step": number}
    return {f"x-sequence-{name}": str(value).lower() for name, value in given.items() if value}


def step(server, model, inputs, sequence_id, key=KEY, **flags):
    """In plain JSON, on a connection of its own, which may reach any worker."""
    sent = headers(sequence_id, **flags) | {"authorization": f"Bearer {key}", "connection": "close"}
    reply = server.http.post(f"/v1/models/{model}:predict", json={"inputs": inputs}, headers=sent)
    return checked(reply).json()["outputs"]


def message(model, inputs, sequence_id, start=False, end=False, **fields):
    kind = "string_param" if isinstance(sequence_id, str) else "int64_param"
    parameters = {
        "sequence_id": {kind: sequence_id},
        "sequence_start": {"bool_param": start},
        "sequence_end": {"bool_param": end},
    }
    return v2.grpc_request(model, inputs, parameters=parameters, **fields)


def streamed(server, messages):
    """Sends them without waiting, and gives each one's outputs or error, in their order."""
    for number, each in enumerate(messages):
        each.id = str(number)
    call = InferenceStub(server.channel).ModelStreamInfer
    replies = list(call(iter(messages), timeout=60, metadata=METADATA))
    replies.sort(key=lambda reply: int(reply.infer_response.id))
    return [each.error_message or v2.grpc_outputs(each.infer_response) for each in replies]
