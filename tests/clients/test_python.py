"""The Python client, sync and asyncio, over both transports."""

import asyncio
import inspect
import socket
import time
from email.utils import formatdate

import numpy as np
import onnxserve_client as api
import pytest
from onnxserve_client._attempts import Attempts
from onnxserve_client._errors import retry_after_s

from support import zoo
from support.reference import assert_same, run_directly
from support.server import wait_until
from support.text_models import TABLE, ids_of, unit

pytestmark = pytest.mark.full

ONE_STEP = {"steps": np.array([1])}
SCALAR = {"x": np.float32(2)}


def own_tls(folder):
    return api.Tls(*(folder / name for name in ("ca.pem", "client.pem", "client.key")))


def test_every_element_type(server, connect):
    client = connect(server)
    for name, number in zoo.RUNNABLE_TYPES.items():
        for shape in [(3, 5), (), (0, 2)]:
            inputs = {"x": zoo.sample(number, shape)}
            outputs = client.predict(f"echo_{name}", inputs)
            assert_same(outputs, inputs)
            assert outputs["x"].flags.writeable


def test_a_reply_in_typed_fields(fragile):
    inputs = {name: zoo.sample(number, (3, 5)) for name, number in zoo.RUNNABLE_TYPES.items()}
    with api.Client(fragile.url) as client:
        assert_same(client.predict("typed", inputs), inputs)


def test_onnxruntimes_answers(server, connect):
    client, rows = connect(server), np.arange(6, dtype=np.float32).reshape(2, 3)
    for model, inputs in [
        ("arithmetic", {"a": rows, "b": rows[::-1]}),
        ("constant", {}),
        ("sequence", {"items": [rows[0], rows[1, :2]], "last": rows[1]}),
        ("sequence", {"items": [], "last": rows[1]}),
        ("optional", {"x": rows[0]}),
        ("optional", {"x": None}),
        ("vectorizer", {"features": {"c": np.float32(0.1), "a": np.float32(2)}}),
        ("int_vectorizer", {"features": {-1: np.float32(0.1)}}),
    ]:
        assert_same(client.predict(model, inputs), run_directly(zoo.MODELS[model], inputs))
    chosen = client.predict("arithmetic", {"a": rows, "b": rows}, outputs="sum", version=1)
    assert_same(chosen, {"sum": rows + rows})


def test_layouts_keep_their_values(server):
    rows = np.arange(6, dtype=np.float32).reshape(2, 3)
    with api.Client(server.url) as client:
        for given in (rows.T, rows[:, ::2], rows[0, ::2], rows.astype(">f4")):
            assert client.predict("echo_float", {"x": given})["x"].tolist() == given.tolist()
        for given in (np.array(["é", ""]), np.array(["é".encode(), b""]), ["é", ""]):
            assert client.predict("echo_string", {"x": given})["x"].tolist() == ["é", ""]


@pytest.mark.parametrize(
    "value",
    [
        [1.0, 2.0],
        1.0,
        np.array([1, "a"], object),
        np.ones(1, np.complex64),
        np.ma.array([1], np.float32, mask=[True]),
        {"a": 1.0},
        {"a": np.float32(1), 1: np.float32(1)},
    ],
    ids=repr,
)
def test_a_value_with_no_exact_form_is_refused(server, value):
    with api.Client(server.url) as client, pytest.raises(TypeError, match="input 'x'"):
        client.predict("echo_float", {"x": value})


def test_metadata(server, connect):
    client = connect(server)
    iris = client.metadata("iris", version=1)
    assert (iris.name, iris.version, list(iris.outputs)) == (
        "iris",
        1,
        ["species", "probabilities"],
    )
    assert iris.inputs["measurements"].shape == (None, 4)
    assert iris.inputs["measurements"].features[0] == "sepal_length"
    assert iris.properties == server.http.get("/v1/models/iris/metadata").json()["properties"]
    assert client.metadata("zipmap").outputs["scores"].labels == ("30", "10", "20")
    assert client.metadata("echo_float").inputs["x"].shape is None
    assert client.metadata("optional").inputs["x"].optional


def test_refusals_are_typed(server, connect):
    client = connect(server)
    with pytest.raises(api.InvalidInput, match=r"^input 'x'.*float64") as caught:
        client.predict("scalar", {"x": np.float64(2)})
    assert caught.value.request_id
    with pytest.raises(api.InvalidInput, match="empty map"):
        client.predict("vectorizer", {"features": {}})
    with pytest.raises(api.NotFound, match=r"^[^{]*'what\?'"):
        client.metadata("what?")
    with pytest.raises(api.NotFound):
        client.predict("scalar", SCALAR, version=2)


def test_only_the_servers_size_limits_apply(server, connect):
    client = connect(server)
    assert client.predict("filled", {"shape": np.array([2**21])})["y"].nbytes == 8 * 2**20
    with pytest.raises(api.TooLarge):
        client.predict("echo_uint8", {"x": np.zeros(8 * 2**20, np.uint8)})


def test_a_deadline_ends_the_call_and_its_run(fragile, connect):
    client, started = connect(fragile), time.monotonic()
    with pytest.raises(api.DeadlineExceeded, match="no answer within"):
        client.predict("loop", zoo.ENDLESS, timeout_s=0.2)
    assert 0.19 < time.monotonic() - started < 5
    assert client.predict("loop", ONE_STEP, timeout_s=1e10)["total"] == 1


def test_a_burst_of_calls_is_answered(server, scheme):
    async def burst(count):
        async with api.AsyncClient(f"{scheme}://{getattr(server, f'{scheme}_address')}") as client:
            calls = (client.predict("scalar", {"x": np.float32(n)}) for n in range(count))
            return [each["y"] for each in await asyncio.gather(*calls)]

    assert asyncio.run(burst(1000)) == [-n for n in range(1000)]


def test_calls_past_sixty_four_wait_in_the_rest_client():
    async def connections_made():
        held = []
        async with await asyncio.start_server(lambda _, end: held.append(end), "127.0.0.1") as mute:
            async with api.AsyncClient(
                f"http://127.0.0.1:{mute.sockets[0].getsockname()[1]}"
            ) as client:
                calls = [asyncio.create_task(client.metadata("m")) for _ in range(64)]
                await asyncio.to_thread(wait_until, lambda: len(held) == 64)
                with pytest.raises(api.DeadlineExceeded):
                    await client.metadata("m", timeout_s=0.5)
                for call in calls:
                    call.cancel()
                await asyncio.wait(calls)
            for end in held:
                end.close()
        return len(held)

    assert asyncio.run(connections_made()) == 64


def test_cancelling_ends_the_run(fragile, scheme):
    async def cancel_and_call_again():
        async with api.AsyncClient(f"{scheme}://{getattr(fragile, f'{scheme}_address')}") as client:
            task = asyncio.create_task(client.predict("loop", zoo.ENDLESS))
            await asyncio.to_thread(fragile.wait_until_busy)
            task.cancel()
            return await client.predict("loop", ONE_STEP)

    assert asyncio.run(cancel_and_call_again())["total"] == 1


def on_each_refusal(monkeypatch, act):
    """`act` takes the call's attempts, before the client decides whether to make another."""
    pause_after = Attempts.pause_after

    def act_first(attempts, *arguments, **options):
        act(attempts)
        return pause_after(attempts, *arguments, **options)

    monkeypatch.setattr(Attempts, "pause_after", act_first)


def test_overload_is_retried(fragile, connect, scheme, overload, refusals, monkeypatch):
    with pytest.raises(api.Unavailable, match="queue"):
        connect(fragile, retries=0).predict("loop", ONE_STEP)
    assert refusals() == 1

    on_each_refusal(monkeypatch, lambda _: overload())
    started = time.monotonic()
    assert connect(fragile).predict("loop", ONE_STEP)["total"] == 1
    assert time.monotonic() - started > (1 if scheme == "http" else 0.125)


def test_no_retry_is_made_past_the_deadline(fragile, overload, refusals, monkeypatch):
    def leave_one_second(attempts):
        monkeypatch.setattr(attempts, "_deadline", time.monotonic() + 1)

    on_each_refusal(monkeypatch, leave_one_second)
    with api.Client(fragile.url) as client, pytest.raises(api.Unavailable) as caught:
        client.predict("loop", ONE_STEP)
    assert (caught.value.retry_after_s, refusals()) == (1, 1)


def test_retry_after_as_a_proxy_may_send_it():
    due = int(time.time()) + 30
    pause_s = retry_after_s(formatdate(due, usegmt=True))
    assert due - time.time() <= pause_s <= 30
    assert retry_after_s("soon") is None


def test_a_request_that_crashes_the_worker_is_not_sent_again(fragile, scheme):
    inputs = {"a": np.int32([-(2**31)] * 2), "b": np.int32([-1] * 2)}
    with (
        api.Client(f"{scheme}://{getattr(fragile, f'{scheme}_address')}") as client,
        pytest.raises(api.ConnectionFailed) as caught,
    ):
        client.predict("divide", inputs)
    assert "failed to connect" not in str(caught.value)
    wait_until(lambda: set(fragile.on_fresh_connections("/v2/health/ready")) == {200})


def test_no_server(open_url, scheme):
    with socket.socket() as unheard, pytest.raises(api.ConnectionFailed, match=scheme):
        unheard.bind(("127.0.0.1", 0))
        open_url(f"{scheme}://127.0.0.1:{unheard.getsockname()[1]}").metadata("iris")


def test_keys_and_tls(guarded, certificates, connect):
    tls = own_tls(certificates)
    assert connect(guarded, tls=tls, api_key="secret").predict("scalar", SCALAR)["y"] == -2
    with pytest.raises(api.Unauthenticated):
        connect(guarded, tls=tls, api_key="wrong").predict("scalar", SCALAR)
    for lacking in (api.Tls(tls.ca), api.Tls(None, tls.cert, tls.key)):
        with pytest.raises(api.ConnectionFailed):
            connect(guarded, tls=lacking, api_key="secret").predict("scalar", SCALAR)


def test_embeddings(guarded, certificates, open_url):
    client = open_url(
        f"https://{guarded.http_address}", tls=own_tls(certificates), api_key="secret"
    )
    expected = [unit(TABLE[ids_of(text)].mean(axis=0)) for text in ("a b", "c")]
    np.testing.assert_allclose(client.embed("words", ["a b", "c"], version=1), expected, atol=1e-6)
    assert client.embed("words", "a " * 20, truncate=True).shape == (1, 6)
    with pytest.raises(api.InvalidInput, match=r"^input\[0\]"):
        client.embed("words", "a " * 20)


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("localhost:8001", {}, "such as http://"),
        ("grpc://localhost:1/v1", {}, "has a path"),
        ("grpc://localhost:1", {"tls": api.Tls()}, "use grpcs://"),
        ("http://localhost:1", {"api_key": "secret\n"}, "^(?!.*secret)api_key"),
    ],
)
def test_bad_settings(url, options, words):
    with pytest.raises(ValueError, match=words):
        api.Client(url, **options)


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {
            name: inspect.signature(each) for name, each in vars(kind).items() if name[0] != "_"
        }

    assert methods(api.Client) == methods(api.AsyncClient)
