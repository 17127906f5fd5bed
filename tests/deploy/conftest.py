import contextlib
import os
import socket
import subprocess

import pytest
from ruamel.yaml import YAML

from support.programs import program, run
from support.server import ROOT


@pytest.fixture(scope="session")
def own_address():
    """Gives loopback addresses on which servers can use the ports that the shipped files name."""
    # Each process has its own, so that none takes an address that another is about to use.
    high, low = divmod(os.getpid() % (254 * 256), 256)
    unused = list(range(1, 255))

    def take():
        while True:
            address = f"127.{high + 1}.{low}.{unused.pop()}"
            with contextlib.suppress(OSError):
                for port in (8001, 50051):
                    socket.create_server((address, port)).close()
                return address

    return take


@pytest.fixture
def start_program(tmp_path):
    """Starts outside programs, and kills them afterwards. Each start gives a check that it runs."""
    processes = []

    def start(name, *arguments, env=None):
        log = tmp_path / f"{name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [program(name), *map(str, arguments)], stdout=output, stderr=output, env=env
            )
        processes.append(process)

        def is_running():
            assert process.poll() is None, log.read_text()[-4000:]
            return True

        return is_running

    yield start
    for process in reversed(processes):
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def services():
    """Those of docker-compose.yml, as compose itself resolves them."""
    text = run(program("docker-compose"), "--profile=replicas", "config", cwd=ROOT)
    return YAML(typ="safe").load(text)["services"]
