"""The default engine, whose framing, limits and goodbyes are our own."""

import contextlib
import socket

import grpc
import ngh2
import numpy as np
import pytest

from support import v2, zoo
from support.raw_grpc import STREAM, WATCH, RawGrpc, frame, framed
from support.refusals import refused
from support.server import Server, wait_until
from support.stubs import InferenceStub

MIB = 2**20
SCALAR = v2.grpc_request("scalar", {"x": np.array(2, np.float32)})
REQUEST = framed(SCALAR.SerializeToString())
ENGINE = "--grpc-engine=nghttp2"
DATA, HEADERS, RESET, SETTINGS, PING, CONTINUATION = 0, 1, 3, 4, 6, 9


def filled(count):
    return framed(v2.grpc_request("filled", {"shape": np.array([count])}).SerializeToString())


def not_yet_sent_away(server, **options):
    """A client that has heard a GOAWAY with its greeting would begin no call."""

    def connect():
        client = RawGrpc(server, **options)
        if not client.seen(ngh2.GoAwayReceived):
            return client
        client.socket.close()
        return None

    return wait_until(connect)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nghttp2")
    models = [zoo.write(folder, name) for name in ("scalar", "filled", "loop")]
    limits = ("--max-request-bytes=4MiB", "--max-buffered-bytes=6MiB", "--max-header-bytes=4KiB")
    with Server(*models, ENGINE, *limits) as server:
        yield server
        assert server.errors() == ""


@pytest.fixture
def raw(own):
    """Whatever a test does on it, the connection must serve on."""
    with RawGrpc(own) as client:
        yield client
        assert client.call(REQUEST).status == 0


@pytest.mark.parametrize(
    ("data", "changes", "status", "words"),
    [
        (b"", {}, 3, "without a request"),
        (REQUEST[:3], {}, 3, "middle of a message"),
        (REQUEST[:-1], {}, 3, "middle of a message"),
        (REQUEST * 2, {}, 3, "takes one message"),
        (b"\1" + REQUEST[1:], {}, 3, "names no grpc-encoding"),
        (b"\7" + REQUEST[1:], {}, 3, "not gRPC messages"),
        (b"\1" + REQUEST[1:], {"grpc_encoding": "gzip"}, 3, "not valid gzip"),
        (b"\0\xff\xff\xff\xff", {}, 8, "--max-request-bytes"),
        (REQUEST, {"grpc_encoding": "zstd"}, 12, "encoding 'zstd'"),
        (REQUEST, {"grpc_timeout": "soon"}, 3, "grpc-timeout"),
        # In one write, since a call whose time ends before its message has come gets other words.
        (REQUEST, {"grpc_timeout": "0n", "is_sent": False}, 4, "no answer within"),
        (REQUEST, {"x_long": "x" * 5000}, 8, "metadata is over the limit"),
    ],
)
def test_a_faulty_call_gets_a_status_that_names_the_cause(raw, data, changes, status, words):
    outcome = raw.call(data, **changes)
    assert (outcome.status, words in outcome.fields["grpc-message"]) == (status, True), outcome


@pytest.mark.parametrize("content_type", ["text/plain", "application/grpc-web+proto"])
def test_what_is_not_grpc_gets_415(raw, content_type):
    stream_id = raw.begin(content_type=content_type)
    raw.until(lambda: raw.outcomes[stream_id].fields)
    assert raw.outcomes[stream_id].fields == {":status": "415"}


def test_a_content_type_may_name_protobuf(raw):
    assert raw.call(REQUEST, content_type="application/grpc+proto").status == 0


@pytest.mark.parametrize("is_together", [True, False])
def test_a_health_watch_keeps_nothing_after_its_request(raw, is_together):
    stream_id = raw.begin(WATCH)
    raw.send(stream_id, framed(b"") * (1 + is_together), is_last=False)
    if not is_together:
        raw.until(lambda: raw.outcomes[stream_id].data)
        raw.send(stream_id, framed(b""), is_last=False)
    assert "takes one message" in raw.outcome(stream_id).fields["grpc-message"]


def test_a_refusal_can_send_back_the_longest_id(own):
    sizes = [(f"grpc.{name}_metadata_size", MIB) for name in ("max", "absolute_max")]
    with (
        grpc.insecure_channel(own.grpc_address, sizes) as channel,
        refused(413, "metadata is over the limit"),
    ):
        predict = channel.unary_unary("/onnxruntime.server.PredictionService/Predict")
        predict(b"", metadata=[("x-ms-client-request-id", "a" * 65_500)])


def test_a_status_waits_for_a_window_that_the_replies_have_just_filled(own, raw):
    size_bytes = len(raw.call(REQUEST, STREAM).data)
    with RawGrpc(own, window_bytes=size_bytes) as client:
        stream_id = client.begin(STREAM)
        client.send(stream_id, REQUEST, is_last=False)
        client.until(lambda: len(client.outcomes[stream_id].data) == size_bytes)
        client.send(stream_id, b"")
        for _ in range(2):  # Each lasts until the server has looked at its connections again.
            assert raw.outcome(raw.begin(grpc_timeout="1n")).status == 4
        client.h2.acknowledge_received_data(size_bytes, stream_id)
        assert client.outcome(stream_id).status == 0


def test_a_burst_that_takes_many_turns_loses_no_message(raw):
    """Each byte is a frame."""
    stream_id, count = raw.begin(STREAM), 1000
    frames = b"".join(frame(DATA, bytes([byte]), 0, stream_id) for byte in REQUEST)
    raw.socket.sendall(frames * count + frame(DATA, b"", 1, stream_id))
    outcome = raw.outcome(stream_id)
    assert (outcome.status, outcome.data) == (0, raw.call(REQUEST, STREAM).data * count)


def test_a_stream_that_ends_early_is_logged_with_its_cause(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "scalar"), ENGINE, "--access-log")
    with RawGrpc(server) as client:
        stream_id = client.begin(STREAM, is_sent=False)
        client.socket.sendall(client.h2.data_to_send() + frame(RESET, bytes(4), 0, stream_id))
        server.wait_for_log('"cancelled"')
        assert client.outcome(client.begin(STREAM, grpc_timeout="1m")).status == 4
        server.wait_for_log('"deadline"')


def test_a_client_that_reads_nothing_is_closed_although_a_stream_is_open(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "filled"), ENGINE, "--idle-timeout=0.5")
    (worker,) = server.workers()
    with not_yet_sent_away(server, window_bytes=2**30) as client:
        client.begin(STREAM, is_sent=False)
        client.send(client.begin(is_sent=False), filled(8 * MIB))
        address = client.socket.getsockname()
        wait_until(lambda: address not in [each.raddr for each in worker.net_connections()])


def test_padded_frames(raw):
    stream_id = raw.begin()
    for flags, piece in ((0x8, REQUEST[:9]), (0x9, REQUEST[9:])):
        raw.socket.sendall(frame(DATA, b"\xff" + piece + bytes(255), flags, stream_id))
    assert raw.outcome(stream_id).status == 0


def test_a_refused_caller_that_sends_on_is_told_to_stop(raw):
    stream_id = raw.begin()
    raw.send(stream_id, b"\0\xff\xff\xff\xff", is_last=False)
    raw.until(lambda: raw.outcomes[stream_id].reset_code is not None)
    assert (raw.outcomes[stream_id].status, raw.outcomes[stream_id].reset_code) == (8, 0)


def test_a_deadline_ends_the_run_of_a_caller_that_does_not_cancel(own, raw):
    endless = framed(v2.grpc_request("loop", zoo.ENDLESS).SerializeToString())
    assert raw.call(endless, grpc_timeout="100m").status == 4
    wait_until(own.is_idle)


def test_a_run_stops_when_its_connection_closes(own):
    with RawGrpc(own) as client:
        client.send(
            client.begin(), framed(v2.grpc_request("loop", zoo.ENDLESS).SerializeToString())
        )
        own.wait_until_busy()
    wait_until(own.is_idle)


@pytest.mark.parametrize("path", ["/inference.GRPCInferenceService/ModelInfer", STREAM])
def test_messages_that_are_still_arriving_count(own, raw, path):
    large = framed(bytes(4 * MIB))
    with RawGrpc(own) as slow:
        stream_id = slow.begin(path)
        slow.send(stream_id, large[:-1], is_last=False)
        slow.until(lambda: slow.flush() or not slow.h2.queued_body_size())
        slow.round_trip()
        wait_until(lambda: raw.call(large).status == 14)
        assert raw.call(REQUEST).status == 0
    wait_until(lambda: raw.call(large).status == 3)


@pytest.mark.parametrize(("count", "calls"), [(2 * MIB, 1), (15_000, 200)], ids=["large", "small"])
def test_replies_that_nobody_reads_are_bounded(own, raw, count, calls):
    with RawGrpc(own, window_bytes=0) as unread:
        for _ in range(calls):
            stream_id = unread.begin()
            unread.send(stream_id, filled(count))
            unread.until(lambda stream_id=stream_id: unread.outcomes[stream_id].fields)
        assert unread.call(filled(count)).status == 14
        assert raw.call(filled(100_000)).status == 14
        assert raw.call(REQUEST).status == 0
    wait_until(lambda: raw.call(filled(100_000)).status == 0)


def test_slow_senders_slow_readers_and_idlers_are_sent_away(start_server, tmp_path):
    models = [zoo.write(tmp_path, name) for name in ("scalar", "filled")]
    # The greeting and the whole calls must beat these, though the test stands still for 2 s.
    server = start_server(*models, ENGINE, "--receive-timeout=3", "--idle-timeout=3")
    host, _, port = server.grpc_address.rpartition(":")
    with (
        socket.create_connection((host, int(port)), timeout=30) as silent,
        RawGrpc(server, window_bytes=0) as client,
    ):
        unary, stream, unread, unread_stream = (client.begin(*p) for p in [(), (STREAM,)] * 2)
        for stream_id in (unary, stream):
            client.send(stream_id, REQUEST[:-1], is_last=False)
        for stream_id in (unread, unread_stream):
            client.send(stream_id, filled(MIB))
        assert [client.outcome(each).status for each in (unary, stream)] == [4, 4]
        assert [client.outcome(each).reset_code for each in (unread, unread_stream)] == [8, 8]
        client.until(lambda: client.seen(ngh2.GoAwayReceived))
        while silent.recv(1000):
            pass


@pytest.mark.parametrize(
    "flood",
    [
        frame(PING, bytes(8)) * 50_000,
        frame(SETTINGS) * 50_000,
        frame(HEADERS, b"\x83", 0, 1) + frame(CONTINUATION, b"", 0, 1) * 50_000,
        frame(HEADERS, b"\x83", 0, 1) + frame(CONTINUATION, b"\0\1a\1b" * 3000, 0, 1) * 50,
        b"GET / HTTP/1.1\r\n\r\n" * 50_000,
    ],
    ids=["pings", "settings", "empty-fragments", "endless-headers", "junk"],
)
def test_a_flood_costs_only_its_own_connection(own, raw, flood):
    with RawGrpc(own) as flooder, contextlib.suppress(ConnectionError):
        flooder.socket.sendall(flood)
        while flooder.socket.recv(MIB):
            pass


def test_a_call_that_crosses_the_first_goaway_is_answered(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "scalar"), ENGINE)
    with RawGrpc(server) as client:
        client.round_trip()
        server.process.terminate()
        client.socket.recv(1, socket.MSG_PEEK)  # It has been sent, but the client has not read it.
        assert client.call(REQUEST).status == 0
        client.until(lambda: client.is_closed)
        assert [each.last_stream_id for each in client.seen(ngh2.GoAwayReceived)] == [2**31 - 1, 1]
    assert (server.process.wait(timeout=10), server.errors()) == (0, "")


def test_old_age_waits_for_a_client_that_is_slow_to_hear_of_it(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "scalar"), ENGINE, "--max-connection-age=0.5")
    with not_yet_sent_away(server) as busy:
        for _ in range(4):  # Two seconds, by the server's own clock.
            with RawGrpc(server) as other:
                other.until(lambda other=other: other.is_closed)
        assert busy.call(REQUEST).status == 0
        busy.until(lambda: busy.is_closed)


def test_a_new_connection_waits_through_a_workers_restart(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "scalar"), ENGINE)
    (worker,) = server.workers()
    worker.kill()
    wait_until(lambda: worker not in server.workers())
    assert InferenceStub(server.channel).ModelInfer(SCALAR).raw_output_contents


def test_a_connection_over_the_limit_may_still_probe(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "scalar"), ENGINE, "--max-connections=1")
    with RawGrpc(server) as first:
        assert first.call(REQUEST).status == 0
        with RawGrpc(server) as second:
            assert second.call(framed(b""), "/grpc.health.v1.Health/Check").status == 0
            assert second.call(REQUEST).status == 14
        assert first.call(REQUEST).status == 0
