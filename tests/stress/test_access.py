"""Keys, TLS and CORS."""

import ssl
import subprocess

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.certificates import write_certificates
from support.folders import write
from support.programs import program
from support.refusals import checked, refused
from support.server import COMMAND, FREE_PORTS, Server
from support.stubs import InferenceStub, PredictionStub, pb, v2_pb

SECRETS = ("first-secret", "second-secret", "third-secret", "admin-secret")
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = write(
        tmp_path_factory.mktemp("keys") / "keys",
        "# rotated\r\nsecond-secret\r\n\r\n".encode("utf-8-sig"),
    )
    env = {
        "ONNXSERVE_API_KEY": "first-secret, third-secret",
        "ONNXSERVE_ADMIN_TOKEN": "admin-secret",
    }
    with Server(
        "--demo",
        f"--api-key-file={keys}",
        f"--cors-origin={ORIGIN}",
        "--log-level=verbose",
        env=env,
    ) as server:
        yield server
        (worker,) = server.workers()
        visible = f"{server.output()} {server.errors()} {worker.cmdline()} {worker.environ()}"
        assert not any(secret in visible for secret in SECRETS)


def over_rest(server, headers):
    checked(server.http.get("/v1/models/iris/metadata", headers=headers))


def over_grpc(server, headers):
    PredictionStub(server.channel).GetModelMetadata(
        pb.GetModelMetadataRequest(), metadata=list(headers.items())
    )


@pytest.mark.parametrize("call", [over_rest, over_grpc])
@pytest.mark.grpc
def test_any_listed_key_opens_and_no_other(guarded, call):
    for secret in SECRETS:
        call(guarded, {"authorization": f"bearer {secret}"})
    for wrong in (
        "Bearer first-secre",
        "Bearer ",
        "Basic first-secret",
        "first-secret",
        "Bearer # rotated",
    ):
        with refused(401) as caught:
            call(guarded, {"authorization": wrong.strip()})
        assert "secre" not in caught.value.message


@pytest.mark.grpc
def test_only_probes_and_the_consoles_files_are_open(guarded):
    paths = guarded.http.get(
        "/openapi.json", headers={"authorization": "Bearer first-secret"}
    ).json()["paths"]
    open_paths = {
        path
        for path in [*paths, "/unknown"]
        for method in paths.get(path, ["get"])
        if guarded.http.request(
            method, path.format(name="iris", version=1, label="stable")
        ).status_code
        != 401
    }
    probes = {"/", "/ping", "/health", "/v2/health/live", "/v2/health/ready"}
    assert open_paths == probes | {"/ui", "/ui/", "/ui/{name}"}
    assert guarded.http.get("/metrics").headers["www-authenticate"] == "Bearer"

    open_methods = set()
    for service in (
        *pb.DESCRIPTOR.services_by_name.values(),
        *v2_pb.DESCRIPTOR.services_by_name.values(),
    ):
        for method in service.methods:
            call = guarded.channel.unary_unary(f"/{service.full_name}/{method.name}").future(b"")
            if call.code() != grpc.StatusCode.UNAUTHENTICATED:
                open_methods.add(method.name)
    assert open_methods == {"ServerLive", "ServerReady"}
    assert (
        health_pb2_grpc.HealthStub(guarded.channel).Check(health_pb2.HealthCheckRequest()).status
        == 1
    )


def test_an_api_key_does_not_manage(guarded):
    with refused(403, "needs the admin token"):
        headers = {"authorization": "Bearer first-secret"}
        checked(guarded.http.post("/v2/repository/models/iris/unload", headers=headers))


def test_cors_is_for_listed_origins_only(guarded, server):
    asking = {
        "origin": ORIGIN,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = guarded.http.options("/score", headers=asking)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        200,
        "authorization",
    )
    assert (
        guarded.http.post("/score", headers={"origin": ORIGIN}).headers[
            "access-control-allow-origin"
        ]
        == ORIGIN
    )
    for reply in (
        guarded.http.options("/score", headers=asking | {"origin": f"{ORIGIN}.evil.example"}),
        server.http.options("/score", headers=asking),
    ):
        assert "access-control-allow-origin" not in reply.headers


def test_listening_beyond_loopback_without_a_key_gets_a_warning(start_server):
    # In a network namespace of its own, where all interfaces means none that leads anywhere.
    isolated = ("unshare", "--user", "--map-root-user", "--net")
    if subprocess.run([program("unshare"), *isolated[1:], "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    for key, is_warned in (([], True), (["--api-key=k"], False)):
        server = start_server("--demo", "--address=0.0.0.0", *key, command=(*isolated, *COMMAND))
        if is_warned:
            server.wait_for_log("without --api-key")
        assert ("without --api-key" in server.errors()) == is_warned


@pytest.fixture
def certificates(tmp_path):
    return write_certificates(tmp_path)


def gets_through(server, folder, identity):
    """Over HTTPS, and over gRPC."""
    own = [folder / f"{identity}.{kind}" for kind in ("key", "pem")] if identity else []
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    if own:
        context.load_cert_chain(own[1], own[0])
    try:
        https = httpx.get(
            f"https://{server.http_address}/", verify=context, timeout=60, trust_env=False
        ).is_success
    except httpx.TransportError:
        https = False
    credentials = grpc.ssl_channel_credentials(
        *(path.read_bytes() for path in [folder / "ca.pem", *own])
    )
    with grpc.secure_channel(server.grpc_address, credentials) as channel:
        call = InferenceStub(channel).ServerLive.future(v2_pb.ServerLiveRequest(), timeout=60)
        return https, call.code() == grpc.StatusCode.OK


@pytest.mark.parametrize("is_mutual", [False, True])
@pytest.mark.grpc
def test_tls_on_both_ports(start_server, certificates, is_mutual):
    flags = [
        "--tls-cert=server.pem",
        "--tls-key=server.key",
        *["--tls-client-ca=ca.pem"] * is_mutual,
    ]
    server = start_server("--demo", *flags, cwd=certificates)
    assert gets_through(server, certificates, "client") == (True, True)
    for identity in (None, "stranger"):
        assert gets_through(server, certificates, identity) == (not is_mutual,) * 2
    with pytest.raises(httpx.TransportError):
        server.http.get("/")
    with refused(503):
        InferenceStub(server.channel).ServerLive(v2_pb.ServerLiveRequest())
    assert server.errors() == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tls-cert=server.pem"], "needs both"),
        (["--tls-cert=server.pem", "--tls-key=client.key"], "key values mismatch"),
        (["--tls-cert=server.pem", "--tls-key=nothing"], "No such file"),
        (["--api-key-file=nothing"], "a readable file"),
        (["--api-key="], "--api-key is empty"),
    ],
)
def test_access_that_cannot_work_stops_the_start(
    certificates, monkeypatch, refusal, flags, message
):
    monkeypatch.chdir(certificates)
    assert message in refusal("--demo", *flags, *FREE_PORTS)
