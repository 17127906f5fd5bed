"""Certificates and keys that change under a running server, and SIGHUP."""

import asyncio
import contextlib
import os
import pty
import shutil
import signal
import ssl
import subprocess

import grpc
import httpx
import pytest

from onnxserve.config.settings import Settings, read_secrets
from onnxserve.supervisor.credentials import CredentialFiles
from support.certificates import write_certificates
from support.folders import write
from support.metrics import metric
from support.programs import program
from support.server import COMMAND, FREE_PORTS, wait_until
from support.stubs import InferenceStub, v2_pb

pytestmark = pytest.mark.slow

BOTH, NEITHER = (True, True), (False, False)


def context_of(trusted, identity):
    context = ssl.create_default_context(cafile=trusted / "ca.pem")
    context.load_cert_chain(identity / "client.pem", identity / "client.key")
    return context


def gets_through(server, trusted, identity, key):
    """On new connections, over HTTPS and over gRPC."""
    headers, https = {"authorization": f"Bearer {key}"}, False
    with contextlib.suppress(httpx.TransportError):
        https = httpx.get(
            f"https://{server.http_address}/v2",
            headers=headers,
            verify=context_of(trusted, identity),
            timeout=60,
            trust_env=False,
        ).is_success
    files = (trusted / "ca.pem", identity / "client.key", identity / "client.pem")
    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in files))
    with grpc.secure_channel(server.grpc_address, credentials) as channel:
        call = InferenceStub(channel).ServerMetadata.future(
            v2_pb.ServerMetadataRequest(), timeout=60, metadata=list(headers.items())
        )
        return https, call.code() == grpc.StatusCode.OK


@pytest.mark.grpc
def test_certificates_and_keys_are_followed(start_server, tmp_path):
    old, new, live = (tmp_path / name for name in ("old", "new", "live"))
    for folder in (old, new):
        folder.mkdir()
        write_certificates(folder)
    shutil.copytree(old, live)
    write(live / "keys", "first\n")
    files = ("--tls-cert=server.pem", "--tls-key=server.key", "--tls-client-ca=ca.pem")
    server = start_server("--demo", *files, "--api-key-file=keys", "--api-key=fixed", cwd=live)

    def eventually(*arguments):
        wait_until(lambda: gets_through(server, *arguments) == BOTH, timeout_s=90, pause_s=0.2)

    shutil.copy(new / "server.pem", live)
    write(live / "keys", "")
    wait_until(lambda: server.errors().count("the last good content stays in use") == 2)
    server.wait_for_log("key values mismatch")
    (worker,) = server.workers()
    worker.kill()
    wait_until(lambda: worker not in server.workers())
    eventually(old, old, "first")
    assert gets_through(server, old, old, "") == NEITHER

    with httpx.Client(
        base_url=f"https://{server.http_address}",
        headers={"authorization": "Bearer fixed"},
        verify=context_of(old, old),
        limits=httpx.Limits(keepalive_expiry=None),
        timeout=60,
        trust_env=False,
    ) as connected:
        assert metric(connected, "onnxserve_credentials_unusable") == 2
        workers = server.workers()
        shutil.copy(new / "server.key", live)
        write(live / "keys", "second\n")
        for process in (server.process, *workers):
            process.send_signal(signal.SIGHUP)
        eventually(new, old, "second")
        assert gets_through(server, old, old, "second") == NEITHER
        assert gets_through(server, new, old, "first") == NEITHER
        shutil.copy(new / "ca.pem", live)
        eventually(new, new, "second")
        assert gets_through(server, new, old, "second") == NEITHER
        # It trusts only the old certificate, so this is still its first connection.
        assert metric(connected, "onnxserve_credentials_unusable") == 0
    assert server.workers() == workers
    assert not any(secret in server.errors() for secret in ("first", "second", "PRIVATE"))


def test_half_of_a_token_is_never_a_token(tmp_path):
    path = write(tmp_path / "tokens", "before\n")
    files = CredentialFiles(Settings(admin_token_file=read_secrets(path)))
    with path.open("wb", buffering=0) as file:
        file.write(b"af")
        asyncio.run(files.look())
        assert files.current.admin_tokens == ("before",)
        file.write(b"ter\n")
    asyncio.run(files.look())
    assert files.current.admin_tokens == ("after",)
    path.unlink()
    asyncio.run(files.look())
    assert (files.current.admin_tokens, files.unusable()) == (("after",), {"admin_tokens": True})


@contextlib.contextmanager
def hung_up(tmp_path, *flags):
    """Gives the process and a client, of a server whose terminal has closed once it was ready."""
    ours, theirs = pty.openpty()
    command = [program("setsid"), "--ctty", *COMMAND, "--demo", *FREE_PORTS, *flags]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([*command, f"--cache-dir={tmp_path}"], **streams) as process:
        try:
            os.close(theirs)
            with os.fdopen(ours) as terminal:
                url = next(line for line in terminal if line.startswith("Listening")).split()[-1]
                client = httpx.Client(base_url=url, timeout=60, trust_env=False)
                wait_until(lambda: client.get("/v2/health/ready").is_success)
            with contextlib.closing(client):
                yield process, client
        finally:
            process.kill()


def test_a_closed_terminal_drains_the_server(tmp_path):
    with hung_up(tmp_path, "--drain-delay=1000") as (_, client):
        wait_until(lambda: client.get("/v2/health/ready").status_code == 503)
        assert client.post("/score", json={"instances": [[1, 2, 3, 4]]}).is_success


def test_a_closed_terminal_ends_the_server_without_an_error(tmp_path):
    with hung_up(tmp_path) as (process, _):
        assert process.wait(timeout=30) == 0
