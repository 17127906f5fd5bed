"""The shipped HAProxy config in front of three real replicas, under REST and gRPC load."""

import contextlib
import csv
import re
import socketserver
import struct
import threading
import time
from ipaddress import IPv4Address

import grpc
import httpx
import numpy as np
import psutil
import pytest

from support.clients import CLIENTS
from support.folders import put_model
from support.refusals import refused
from support.server import ROOT, wait_until
from support.traffic import WIDTH, Callers, fill_of

pytestmark = pytest.mark.full

# Each replica's model is filled with its number, so a reply says where it came from.
REPLICAS = (1, 2, 3)
CALLERS = ("v2-rest-binary", "plain-json", "v2-grpc-raw", "tensorproto-grpc-raw")


class Nameserver(socketserver.BaseRequestHandler):
    """Answers for the replicas' names, as Docker does for those of services."""

    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(0, 12) + 5]
        address = self.server.addresses.get(question[1 : 1 + question[0]].decode())
        answer = b""
        if address and question.endswith(b"\0\1\0\1"):
            answer = struct.pack("!3HIH", 0xC00C, 1, 1, 600, 4) + IPv4Address(address).packed
        header = query[:2] + struct.pack("!5H", 0x8180, 1, bool(answer), 0, 0)
        connection.sendto(header + question + answer, self.client_address)


class Cluster:
    """To the clients it is one server, with a single gRPC connection."""

    def __init__(self, address, start_replica):
        self.address, self.start_replica, self.replicas = address, start_replica, {}
        self.http = httpx.Client(base_url=f"http://{address}:8001", timeout=60, trust_env=False)
        self.channel = grpc.insecure_channel(
            f"{address}:50051",
            [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)],
        )

    def start(self, *numbers):
        self.replicas |= {number: self.start_replica(number) for number in numbers}
        for number in numbers:
            self.replicas[number].start()
        wait_until(lambda: self.states() == ["UP"] * 2 * len(REPLICAS), pause_s=0.1)

    def states(self):
        with contextlib.suppress(httpx.ConnectError):
            table = self.http.get(f"http://{self.address}:8404/;csv").text.splitlines()
            return [row["status"] for row in csv.DictReader(table) if "replica-" in row["svname"]]


@pytest.fixture
def balancer(services, own_address, start_program, start_server, tmp_path):
    """With no replica yet."""
    names = socketserver.UDPServer(("127.0.0.1", 0), Nameserver)
    names.addresses = {}
    threading.Thread(target=names.serve_forever, args=(0.05,)).start()

    def start_replica(number):
        name, folder = f"replica-{number}", tmp_path / str(number)
        put_model(folder / "m.onnx", number)
        # At a new address each time, as a container may be.
        names.addresses[name] = own_address()
        return start_server(
            *[folder if each == "/models" else each for each in services[name]["command"]],
            env=services[name]["environment"] | {"ONNXSERVE_ADDRESS": names.addresses[name]},
            ports=(),
            wait=False,
        )

    cluster = Cluster(own_address(), start_replica)
    try:
        env = {
            "LISTEN_ADDRESS": cluster.address,
            "NAMESERVER": f"127.0.0.1:{names.server_address[1]}",
        }
        is_running = start_program("haproxy", "-f", ROOT / "deploy/compose/haproxy.cfg", env=env)
        wait_until(lambda: is_running() and cluster.states())
        with contextlib.closing(cluster.http), cluster.channel:
            yield cluster
    finally:
        names.shutdown()
        names.server_close()
        for replica in cluster.replicas.values():
            replica.process.kill()


class Load(Callers):
    """Two threads of each kind of caller, which never retry."""

    def __init__(self, cluster):
        self.failures = []  # When each call began, its thread, and the error.
        self._answered = set()
        super().__init__(CALLERS * 2, cluster)

    def wait_for_answers(self, replicas):
        """Returns once each of them has answered each kind of caller since the call."""
        self._answered.clear()
        wanted = {(caller, number) for caller in CALLERS for number in replicas}
        wait_until(lambda: wanted <= self._answered)

    def _call(self, cluster, caller):
        while not self._stop.wait(0.01):
            began = time.monotonic()
            try:
                self._answered.add((caller, fill_of(cluster, client=caller)))
            except Exception as error:
                self.failures.append((began, threading.get_ident(), (caller, error)))


def test_calls_are_spread_and_passed_on_whole(balancer):
    for caller in ("v2-rest-binary", "v2-grpc-raw"):
        with refused(503):
            fill_of(balancer, client=caller)
    balancer.start(*REPLICAS)

    x = np.full((16384, WIDTH), 1 / WIDTH, np.float32)
    for caller in ("v2-rest-binary", "v2-grpc-raw", "v2-grpc-stream"):
        fills = [fill_of(balancer, client=caller) for _ in range(30)]
        assert all(fills.count(number) >= 5 for number in REPLICAS), fills
        y = CLIENTS[caller](balancer).infer("m", {"x": x})["y"]
        assert y.shape == x.shape and np.unique(y).item() in REPLICAS
        with refused(404, "absent"):
            fill_of(balancer, "absent", caller)


def test_a_rolling_restart_fails_no_request(balancer, tmp_path):
    def why_it_went_down(number, since):
        pattern = re.compile(rf"rest_replicas/replica-{number} is DOWN, reason: ([^,]+),")
        return wait_until(lambda: pattern.search(log.read_text(), since))[1]

    log = tmp_path / "haproxy.log"
    balancer.start(*REPLICAS)
    with Load(balancer) as load:
        load.wait_for_answers(REPLICAS)
        for number in REPLICAS:
            old, since = balancer.replicas[number].process, len(log.read_text())
            old.terminate()
            wait_until(lambda: balancer.states().count("DOWN") == 2, pause_s=0.1)
            reason = why_it_went_down(number, since)
            assert reason.startswith("Layer7"), "it left before the balancer had noticed"
            assert old.wait(timeout=30) == 0
            balancer.start(number)
            load.wait_for_answers(REPLICAS)
    assert load.failures == []


def test_a_killed_replica_fails_only_its_calls_in_flight(balancer):
    balancer.start(*REPLICAS)
    victim = balancer.replicas[2]
    with Load(balancer) as load:
        load.wait_for_answers(REPLICAS)
        (worker,) = victim.workers()
        victim.process.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
            wait_until(lambda: not worker.net_connections() and worker.num_threads() == 1)
        victim.process.wait()
        gone = time.monotonic()
        wait_until(lambda: balancer.states().count("DOWN") == 2, pause_s=0.1)
        load.wait_for_answers((1, 3))
    assert [failure for failure in load.failures if failure[0] > gone] == []
    threads = [thread for _, thread, _ in load.failures]
    assert len(threads) == len(set(threads)), load.failures
