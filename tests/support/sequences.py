"""Sends steps of sequences."""

import itertools

from support import v2, zoo
from support.folders import write
from support.refusals import checked
from support.stubs import InferenceStub

KEY = "first"
METADATA = [("authorization", f"Bearer {KEY}")]
new_id = itertools.count(1000).__next__

# It takes the sequence's id in the narrowest type that Triton allows.
TOTAL = """
g (int32[b, 1] x, int32[b, 1] total, int32[b, 1] ID) => (int32[b, 1] y, int32[b, 1] next) {
    next = Add(total, x)
    y = Identity(next)
}"""
TOTAL_CONFIG = """
max_batch_size: 8
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } }
  state { input_name: "total" output_name: "next" data_type: TYPE_INT32 dims: 1 }
}"""


def put_total(folder):
    """A model that gives the sum of its sequence's inputs."""
    zoo.save(zoo.from_text(TOTAL), folder / "1/model.onnx")
    write(folder / "config.pbtxt", TOTAL_CONFIG)
    return folder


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


def streamed(server, messages, metadata=()):
    """Sends them without waiting, and gives each one's outputs or error, in their order."""
    for number, each in enumerate(messages):
        each.id = str(number)
    call = InferenceStub(server.channel).ModelStreamInfer
    replies = list(call(iter(messages), timeout=60, metadata=[*METADATA, *metadata]))
    replies.sort(key=lambda reply: int(reply.infer_response.id))
    return [each.error_message or v2.grpc_outputs(each.infer_response) for each in replies]
