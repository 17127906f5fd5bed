"""A real `onnxserve` process on free loopback ports."""

import atexit
import contextlib
import functools
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import httpx
import psutil

ROOT = Path(__file__).resolve().parents[2]
COMMAND = (sys.executable, "-m", "onnxserve")
FREE_PORTS = ("--http-port=0", "--grpc-port=0")
_GAIN_CHANGED = re.compile(r'^.*"level":"info".*: batching is now .*\n', re.MULTILINE)
# Otherwise every client would read all the authorities' certificates anew.
_tls_context = functools.cache(functools.partial(httpx.create_ssl_context, trust_env=False))


def wait_until(condition, timeout_s=90, pause_s=0.01):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_s} s"
        time.sleep(pause_s)
    return value


def free_ports(count):
    """They stay bound, so Linux gives them to nobody by chance. A server can still listen there."""
    ports = []
    for _ in range(count):
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        ports.append(holder.getsockname()[1])
        atexit.register(holder.close)
        if not psutil.LINUX:  # There it would keep that server out too.
            holder.close()
    return ports


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def model_path(prefix, model, version=""):
    return f"{prefix}/models/{model}" + (f"/versions/{version}" if version else "")


def run_cli(*arguments, env=None, cwd=None):
    """For command lines that end by themselves."""
    with tempfile.TemporaryDirectory() as cache:
        return subprocess.run(
            [*COMMAND, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=60,
            cwd=cwd,
            env=os.environ | {"ONNXSERVE_CACHE_DIR": cache} | (env or {}),
        )


class Server:
    def __init__(self, *arguments, env=None, command=COMMAND, ports=FREE_PORTS, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._stdout, self._stderr = (Path(self._folder.name, name) for name in ("out", "err"))
        self.cache = Path(self._folder.name, "cache")
        self._resources = contextlib.ExitStack()
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments), *ports],
                stdout=stdout,
                stderr=stderr,
                env=os.environ | {"ONNXSERVE_CACHE_DIR": str(self.cache)} | (env or {}),
                cwd=cwd,
            )

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def start(self):
        wait_until(lambda: "Try it:" in self._living_output(), timeout_s=600)
        return self

    def _living_output(self):
        assert self.process.poll() is None, f"the server exited: {self.errors()}"
        return self.output()

    def output(self):
        return self._stdout.read_text()

    def errors(self):
        """Its log, without the lines that tell whether merged runs have proved faster."""
        return _GAIN_CHANGED.sub("", self._stderr.read_text())

    def wait_for_log(self, text):
        """Threads write the log, so a line may come later than what it tells of."""
        try:
            wait_until(lambda: text in self.errors())
        except AssertionError:
            raise AssertionError(f"{text!r} is not in the log:\n{self.errors()}") from None

    def _announced(self, pattern):
        return wait_until(lambda: re.search(pattern, self._living_output()))[1]

    @functools.cached_property
    def http_address(self):
        return self._announced(r"Listening at: https?://(\S+)\n")

    @functools.cached_property
    def grpc_address(self):
        return self._announced(r"GRPC Listening at: (\S+)\n")

    @property
    def url(self):
        return f"http://{self.http_address}"

    @property
    def http_endpoint(self):
        host, _, port = self.http_address.rpartition(":")
        return host, int(port)

    @functools.cached_property
    def http(self):
        return self._resources.enter_context(self._http_client())

    def _http_client(self, **options):
        return httpx.Client(
            base_url=self.url, timeout=60, trust_env=False, verify=_tls_context(), **options
        )

    @functools.cached_property
    def channel(self):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        return self._resources.enter_context(grpc.insecure_channel(self.grpc_address, options))

    def workers(self):
        return self._children("onnxserve.worker")

    def model_processes(self):
        return self._children("onnxserve.model_process")

    def _children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] * (module in child.cmdline())
        return found

    def replace_worker(self):
        """Kills one, and returns once another listens on both ports in its place."""
        before = self.workers()
        before[0].kill()
        port = int(self.grpc_address.split(":")[1])

        def listens(worker):
            with contextlib.suppress(psutil.NoSuchProcess):
                return any(each.laddr.port == port for each in worker.net_connections())

        wait_until(lambda: any(listens(each) for each in self.workers() if each not in before))
        wait_until(lambda: self.on_fresh_connections("/v2/health/ready"))

    @contextlib.contextmanager
    def only_running(self, worker):
        others = [each for each in self.workers() if each != worker]
        for each in others:
            each.suspend()
        try:
            yield
        finally:
            for each in others:
                each.resume()

    def on_fresh_connections(self, path, json=None):
        """The statuses of 16 requests, which may each reach any worker."""
        method, once = "POST" if json else "GET", httpx.Limits(max_keepalive_connections=0)
        with self._http_client(limits=once) as client:
            return [client.request(method, path, json=json).status_code for _ in range(16)]

    @contextlib.contextmanager
    def calling(self, model, inputs):
        """A gRPC call whose run is under way. It is cancelled afterwards."""
        from support import stubs, v2  # They import this module.

        call = stubs.InferenceStub(self.channel).ModelInfer.future(v2.grpc_request(model, inputs))
        try:
            self.wait_until_busy()
            yield call
        finally:
            call.cancel()

    def cpu_seconds(self):
        return sum(
            sum(worker.cpu_times()[:2]) for worker in (*self.workers(), *self.model_processes())
        )

    def wait_until_busy(self):
        """Returns once a run is clearly under way."""
        before = self.cpu_seconds()
        wait_until(lambda: self.cpu_seconds() > before + 0.2, pause_s=0.04)

    def is_idle(self):
        before = self.cpu_seconds()
        time.sleep(0.25)  # The span of a measurement, not a wait for an event.
        return self.cpu_seconds() - before < 0.05

    def close(self):
        self._resources.close()
        if self.process.poll() is None:
            workers = self.workers()
            self.process.terminate()
            try:
                self.process.wait(timeout=10)
            except subprocess.TimeoutExpired:
                for process in (self.process, *workers):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                self.process.wait()
        self._folder.cleanup()
