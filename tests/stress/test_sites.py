"""What a server without a key does with other names than its own, and with other sites' pages."""

import argparse

import grpc
import pytest

from onnxserve.cli import serve
from onnxserve.core.errors import Forbidden, StartupFailed
from onnxserve.transports.sites import SiteCheck
from support.raw_http import RawConnection
from support.refusals import checked, refused
from support.server import Server
from support.stubs import PredictionStub, pb

LISTED = "https://app.test"
OTHER = "http://other.test"
PREDICT, BODY = "/v1/models/iris:predict", '{"instances":[[5.1,3.5,1.4,0.2]]}'


@pytest.fixture(scope="module")
def keyless():
    flags = ("--allowed-host=Models.Test:80", f"--cors-origin={LISTED}", "--admin-token=t")
    with Server("--demo", *flags, "--allowed-host=*.tunnel.test") as running:
        yield running


def predict(server, headers):
    return checked(server.http.post(PREDICT, content=BODY, headers=headers))


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LocalHost:8001", "localhost.", "a.b.localhost:1", "ip6-localhost"),
        *("127.0.0.1", "127.9.9.9:80", "127.1", "2130706433", "0x7f.1", "0.0.0.0", "192.0.2.1"),
        *("[::1]", "[::1]:8001", "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]"),
        *("models.test", "MODELS.test.:8443", "a.tunnel.test"),
    ],
)
def test_its_own_names_and_any_address_are_answered(keyless, host):
    assert predict(keyless, {"host": host}).json()["predictions"][0]["species"] == "setosa"


@pytest.mark.parametrize(
    "host",
    [
        *("other.test", "other.test:8001", "localhost.other.test", "notlocalhost", "tunnel.test"),
        *("127.0.0.1.other.test", "1.2.3.4.5", "a.models.test", "xtunnel.test"),
    ],
)
def test_another_name_is_refused(keyless, host):
    # After rebinding, the browser takes the page and the server for one origin.
    claims = {"sec-fetch-site": "same-origin", "x-forwarded-host": "localhost"}
    with refused(403, "--allowed-host", host.removesuffix(":8001")):
        predict(keyless, {"host": host, "origin": f"http://{host}"} | claims)


@pytest.mark.parametrize(
    ("target", "hosts", "status"),
    [
        ("http://other.test", ["localhost"], 403),
        ("http://localhost@other.test", ["localhost"], 403),
        ("http://localhost:1", ["other.test"], 200),
        ("http://[::1]:1", ["other.test"], 200),
        ("", ["localhost", "other.test"], 403),
        ("", ["other.test:1@localhost"], 403),
        ("", [], 200),
    ],
)
def test_the_host_of_an_unusual_request(keyless, target, hosts, status):
    lines = [f"GET {target}/v1/models HTTP/1.1", *(f"Host: {host}" for host in hosts), "", ""]
    with RawConnection(keyless) as connection:
        connection.send("\r\n".join(lines).encode())
        assert connection.reply()[0] == status


@pytest.mark.parametrize(
    "headers",
    [
        {"sec-fetch-site": "same-origin", "origin": "https://proxy.test"},
        {"sec-fetch-site": "none"},
        {"sec-fetch-site": "cross-site", "origin": LISTED},
        {"origin": LISTED},
        {"origin": "http://localhost:8001", "host": "localhost:8001"},
        {"origin": "http://proxy.test", "x-forwarded-host": "proxy.test"},
        {"origin": "http://proxy.test", "x-onnxserve-console": "1"},
        {"sec-fetch-mode": "cors"},  # All that Node's fetch sends.
    ],
)
def test_its_own_pages_and_listed_ones_are_answered(keyless, headers):
    assert predict(keyless, headers).json()["predictions"][0]["species"] == "setosa"


@pytest.mark.parametrize(
    "headers",
    [
        {"sec-fetch-site": "cross-site", "origin": OTHER},
        {"sec-fetch-site": "cross-site", "origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
        {"sec-fetch-site": "cross-site", "origin": OTHER, "x-onnxserve-console": "1"},
        {"sec-fetch-site": "cross-site", "origin": "https://localhost", "host": "localhost"},
        {"sec-fetch-site": "same-site", "origin": "http://localhost:3000", "host": "localhost:1"},
        {"origin": "http://localhost:3000", "host": "localhost:8001"},
        {"origin": OTHER},
        {"origin": f"{LISTED}.other.test"},
        {"origin": "null"},
        {"origin": "null", "host": ""},
    ],
)
def test_another_sites_page_is_refused(keyless, headers):
    with refused(403, "--cors-origin"):
        predict(keyless, headers)


@pytest.mark.parametrize(
    "headers",
    [{"host": "other.test"}, {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"}],
)
def test_only_probes_and_the_consoles_files_are_spared(keyless, headers):
    paths, headers = keyless.http.get("/openapi.json").json()["paths"], dict(headers)
    headers["authorization"] = "Bearer t"
    spared = {
        path
        for path in [*paths, "/unknown", "/v2/unknown"]
        for method in paths.get(path, ["get", "post"])
        if "has no key"
        not in keyless.http.request(
            method, path.format(name="x", version=1, label="stable"), headers=headers
        ).text
    }
    probes = {"/", "/ping", "/health", "/v2/health/live", "/v2/health/ready"}
    assert spared == probes | {"/ui", "/ui/", "/ui/{name}"}


def test_a_page_that_is_turned_away_runs_nothing(keyless):
    def rows():
        return keyless.http.get("/v2/models/iris/stats").json()["model_stats"][0]["inference_count"]

    predict(keyless, {})
    before = rows()
    for headers in ({"host": "other.test"}, {"origin": OTHER}):
        with refused(403):
            predict(keyless, headers)
    assert rows() == before > 0


def test_a_listed_page_may_delete(keyless):
    asking = {"origin": LISTED, "access-control-request-method": "DELETE"}
    reply = keyless.http.options("/v1/models/iris/versions/1", headers=asking)
    assert "DELETE" in reply.headers["access-control-allow-methods"]


@pytest.mark.grpc
def test_grpc_refuses_another_sites_page(keyless):
    def call(origin):
        return PredictionStub(keyless.channel).GetModelMetadata.future(
            pb.GetModelMetadataRequest(),
            metadata=[("origin", origin), ("sec-fetch-site", "cross-site")],
        )

    assert call(LISTED).code() == grpc.StatusCode.OK
    with refused(403, "--cors-origin"):
        call(OTHER).result()


def settings_of(*flags):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return serve.read_settings(parser.parse_args(flags))


@pytest.mark.parametrize(
    ("address", "flags", "refusals"),
    [
        *((each, [], {"host", "origin"}) for each in ("127.0.0.5", "::1", "::ffff:127.0.0.1")),
        *((each, [], {"origin"}) for each in ("0.0.0.0", "::", "192.0.2.1")),
        ("0.0.0.0", ["--allowed-host=models.test"], {"host", "origin"}),
        ("127.0.0.1", ["--allowed-host=*"], {"origin"}),
        ("127.0.1.1", ["--address=other.test"], {"origin"}),
        ("127.0.0.1", ["--cors-origin=*"], {"host"}),
        ("127.0.0.1", ["--api-key=k"], set()),
    ],
)
def test_what_is_checked_follows_the_address_and_the_flags(address, flags, refusals):
    sites, seen = SiteCheck(settings_of(*flags), address), set()
    for name, value in (("host", "other.test"), ("origin", OTHER)):
        try:
            sites.check("POST", {name.encode(): value.encode()})
        except Forbidden:
            seen.add(name)
    assert seen == refusals


@pytest.mark.parametrize("text", ["https://models.test", "a b", "a.*", "models.test/ui", ""])
def test_an_allowed_host_must_be_a_name(text):
    with pytest.raises(StartupFailed, match=r"--allowed-host is .*; expected a name"):
        settings_of(f"--allowed-host={text}")
