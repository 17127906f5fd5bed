"""The load generator, against a server that does as each test says."""

import contextlib
import http.server
import itertools
import math
import threading
import time

import pytest

from onnxserve.cli.sizing.candidates import AS_CONFIGURED
from onnxserve.cli.sizing.comparison import Comparison
from onnxserve.cli.sizing.generator import Address, Generator
from onnxserve.cli.sizing.measurement import Measurement
from onnxserve.cli.sizing.report import Report
from onnxserve.cli.sizing.requests import Request, Workload
from onnxserve.cli.sizing.study import Study
from onnxserve.core.errors import CommandFailed

REQUESTS = [Request("/a", b"first", "line 1"), Request("/b", b"second", "line 2")]


@contextlib.contextmanager
def calling(answer, connections=100, has_state=False, prefix="", on_tick=lambda: None):
    """`answer` takes the handler, with the body, and gives a status, or None to hang up."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.body = self.rfile.read(int(self.headers["content-length"]))
            if (status := answer(self)) is None:
                self.close_connection = True
                return
            closing = b"connection: close\r\n" * self.close_connection
            head = b"HTTP/1.1 %d X\r\n%bcontent-length: 15\r\n\r\n" % (status, closing)
            self.wfile.write(head + b'{"error": "no"}')

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """The generator resets its connections."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = Address(f"127.0.0.1:{server.server_port}{prefix}", "key")
        try:
            with Generator(address, REQUESTS, has_state, connections, on_tick) as generator:
                yield generator
        finally:
            server.shutdown()


def poisson(generator, rate, count, bound_s=20):
    return generator.poisson(rate, count, bound_s, time.perf_counter() + 60)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the generator's clock on by so many seconds."""
    skips_s = []
    monkeypatch.setattr(
        "onnxserve.cli.sizing.generator.now", lambda: time.perf_counter() + sum(skips_s)
    )
    return skips_s.append


def test_no_request_waits_for_a_reply():
    all_have_come, seen = threading.Barrier(30), []

    def answer(request):
        seen.append((request.path, request.body, request.headers["authorization"]))
        all_have_come.wait(20)
        return 200

    with calling(answer, prefix="/ml/") as generator:
        result = poisson(generator, 200, 30)
    assert (result.requests, result.failures) == (30, 0)
    one, other = ("/ml/a", b"first", "Bearer key"), ("/ml/b", b"second", "Bearer key")
    assert sorted(seen) == [one] * 15 + [other] * 15


def test_latency_counts_from_when_a_request_was_due():
    numbers = itertools.count()

    def answer(_):
        time.sleep(0.5 * (next(numbers) == 0))
        return 200

    with calling(answer, connections=1) as generator:
        # All are due within 0.1 s, and only the first is slow once it has been sent.
        assert poisson(generator, 200, 20).p50_s > 0.39


def notes_on(run, bound_s, connections):
    """Of a search in which that was the only run."""
    study = Study(AS_CONFIGURED, bound_s, Measurement(100, 1, 0, 0.01, 0.01), runs=[run])
    report = Report("m", bound_s, Workload([], ""), Comparison([study], study), connections, 0)
    return " ".join(report.document()["notes"])


def test_a_generator_that_stalls_takes_the_blame():
    # It stands still for 0.3 s at a time, and the run is long enough to meet one such stall.
    with calling(lambda _: 200, on_tick=lambda: time.sleep(0.3)) as generator:
        run = poisson(generator, 50, 50)
    assert run.p99_s >= run.generator_delay_s > 0.15
    assert "The load generator was the limit" in notes_on(run, 0.1, 100)


def test_a_slow_server_takes_the_blame(skip_ahead):
    all_have_come = threading.Barrier(10, action=lambda: skip_ahead(15))

    def answer(_):
        all_have_come.wait(20)
        return 200

    with calling(answer) as generator:
        run = poisson(generator, 50, 10)
    assert not run.failures and not run.holds(15)
    assert not notes_on(run, 15, 100)


def test_too_few_connections_take_the_blame():
    with calling(lambda _: time.sleep(0.01) or 200, connections=1) as generator:
        run = poisson(generator, 5000, 50)
    assert "The load generator was the limit" in notes_on(run, 0.4, 1)


@pytest.mark.parametrize("status", [503, 500, 429, None])
def test_failures_count_against_the_bound(status):
    numbers = itertools.count()
    with calling(lambda _: status if next(numbers) in (3, 9) else 200) as generator:
        result = poisson(generator, 500, 100)
    assert (result.requests, result.failures, result.p99_s) == (100, 2, math.inf)
    assert result.p50_s < 20
    assert not result.holds(20)


def test_connections_that_the_server_closes_are_replaced(skip_ahead):
    numbers = itertools.count(1)

    def answer(request):
        request.close_connection = True
        if next(numbers) == 20 + 3:  # The third of the second run ends it.
            skip_ahead(30)
        return 200

    with calling(answer, connections=2) as generator:
        assert poisson(generator, 200, 20).failures == 0
        result = generator.back_to_back(1, 30, time.perf_counter() + 60)
    assert result.failures == 0
    assert result.requests > 1


def test_a_request_that_no_rate_would_help_is_named():
    with (
        calling(lambda request: 400 if request.path == "/b" else 200) as generator,
        pytest.raises(CommandFailed, match="line 2 was refused: no"),
    ):
        poisson(generator, 100, 10)


def test_requests_under_way_together_are_sequences_of_their_own():
    all_have_come, ids = threading.Barrier(10), set()

    def answer(request):
        ids.add(request.headers["x-sequence-id"])
        all_have_come.wait(20)
        return 200

    with calling(answer, has_state=True) as generator:
        poisson(generator, 200, 10)
    assert len(ids) == 10


def test_a_server_that_never_answers_does_not_hold_it_up():
    released = threading.Event()
    with calling(lambda _: released.wait(30) and 200) as generator:
        assert poisson(generator, 100, 5, bound_s=0.01).failures == 5
        assert generator.back_to_back(1, 0, time.perf_counter() + 0.2) is None
        released.set()
