"""Steady requests over both transports, which count failed and wrong replies."""

import collections
import contextlib
import os
import threading
import time

import grpc
import httpx
import numpy as np

from support.clients import CLIENTS
from support.server import wait_until

WIDTH = 64
_CLIENTS = ("tensorproto-binary-raw", "v2-grpc-raw", "v2-rest-binary")
_HTTP_CLIENT_COUNT = sum("grpc" not in name for name in _CLIENTS)
_LONGEST_S = 120


def fill_of(server, model="m", client="v2-rest-binary", version=""):
    """The number that fills the weights of the `zoo.matmul` model that answers; None if mixed."""
    x = np.full((1, WIDTH), 1 / WIDTH, np.float32)
    y = CLIENTS[client](server).infer(model, {"x": x}, version=version)["y"]
    return float(y[0, 0]) if (y == y[0, 0]).all() else None


class Callers:
    """A thread for each name, in `_call(*arguments, name)` until `_stop` is set."""

    def __init__(self, names, *arguments):
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._call, args=(*arguments, n)) for n in names]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()


class Traffic(Callers):
    def __init__(self, server, model="m"):
        self.failures = []
        self.answers = collections.Counter()
        self._latest = {}
        super().__init__(_CLIENTS, server, model)
        # Made here, so that the threads do not race to make them.
        assert server.http and server.channel

    def wait_for(self, fill):
        """Returns once every caller has been given this answer since the call."""
        self._latest.clear()
        wait_until(lambda: [self._latest.get(name) for name in _CLIENTS] == [fill] * len(_CLIENTS))

    def failures_apart_from_closing(self):
        """In the instant that a listener closes, the kernel may reset each HTTP caller's connection
        that no worker has accepted, and grpcio may cancel calls that no handler has seen."""
        # httpx raises the second if the reset comes while it is still sending.
        resets = (httpx.ReadError, httpx.RemoteProtocolError)
        excused = [each for each in self.failures if isinstance(each, resets)][:_HTTP_CLIENT_COUNT]
        if os.environ.get("ONNXSERVE_GRPC_ENGINE") == "grpcio":
            cancelled = grpc.StatusCode.CANCELLED
            excused += [each for each in self.failures if getattr(each, "status", 0) == cancelled]
        return [each for each in self.failures if each not in excused]

    def _call(self, server, model, client):
        deadline = time.monotonic() + _LONGEST_S
        while not self._stop.wait(0.002) and time.monotonic() < deadline:
            try:
                self._latest[client] = fill = fill_of(server, model, client)
                self.answers[fill] += 1
            except Exception as error:
                self.failures.append(error)


@contextlib.contextmanager
def flawless_traffic(server, *fills, model="m"):
    """Starts at the first fill. Afterwards no request has failed, and each fill was answered."""
    with Traffic(server, model) as traffic:
        traffic.wait_for(fills[0])
        yield traffic
    assert traffic.failures == []
    assert set(traffic.answers) == set(fills)
