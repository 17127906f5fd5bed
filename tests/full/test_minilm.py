"""A real transformer, from Hugging Face's cache."""

import numpy as np
import pytest

from support.clients import CLIENTS
from support.programs import minilm_path
from support.reference import assert_same, open_session, run_directly
from support.refusals import refused
from support.server import Server

pytestmark = pytest.mark.full


def sentences(rows, tokens):
    ids = np.random.default_rng(tokens).integers(1000, 30000, (rows, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


@pytest.fixture(scope="module")
def server():
    with Server(f"minilm={minilm_path()}") as running:
        yield running


@pytest.fixture(scope="module")
def session(server):
    threads = server.http.get("/v1/models/minilm/metadata").json()["session"][
        "intra_op_num_threads"
    ]
    return open_session(minilm_path(), threads)


@pytest.mark.parametrize("client_name", CLIENTS)
def test_minilm_gives_onnxruntimes_answers(server, session, client_name):
    client = CLIENTS[client_name](server)
    for inputs in (sentences(1, 9), sentences(3, 24)):
        assert_same(client.infer("minilm", inputs), run_directly(session, inputs))
    with refused(400, "rejected the request", "int64[1, 600]"):
        client.infer("minilm", sentences(1, 600))
