"""HTTP/1.1 as it is really spoken."""

import json

import pytest

from support.raw_http import RawConnection, head
from support.server import wait_until

PATH = "/v1/models/scalar:predict"
JSON = "Content-Type: application/json"


def body(number):
    return b'{"inputs":{"x":{"floatData":[%d]}}}' % number


def request(number, *lines):
    return head(PATH, JSON, f"Content-Length: {len(body(number))}", *lines) + body(number)


def answer(connection):
    status, _, content = connection.reply()
    assert status == 200, content
    return json.loads(content)["outputs"]["y"]["floatData"][0]


@pytest.fixture
def connection(server):
    with RawConnection(server) as opened:
        yield opened


def test_pipelined_requests_are_answered_in_order(connection):
    probe = head("/", method="GET")
    connection.send(b"".join(request(number) + probe for number in range(1, 200)))
    for number in range(1, 200):
        assert answer(connection) == -number
        assert connection.reply()[2] == b"Healthy"


def test_a_request_sent_byte_by_byte(connection):
    for byte in request(5):
        connection.send(bytes([byte]))
    assert answer(connection) == -5


def test_chunked_transfer_with_a_trailer(connection):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body(7))
    trailer = b"0\r\nContent-Type: application/abc\r\n\r\n"
    connection.send(head(PATH, JSON, "Transfer-Encoding: chunked") + chunks + trailer + request(8))
    assert (answer(connection), answer(connection)) == (-7, -8)


def test_expect_100_continue(connection):
    connection.send(request(3, "Expect: 100-Continue").removesuffix(body(3)))
    assert connection.reply()[0] == 100
    connection.send(body(3))
    assert answer(connection) == -3


def test_a_declared_length_over_the_limit_is_refused_before_the_upload(connection):
    connection.send(head(PATH, JSON, f"Content-Length: {2**40}", "Expect: 100-continue"))
    status, headers, content = connection.reply()
    assert (status, json.loads(content)["error_code"]) == (413, 413)
    assert headers["x-ms-request-id"]
    assert connection.is_closed()


def test_a_chunked_body_over_the_limit(server):
    assert server.http.post(PATH, content=(b" " * 2**20 for _ in range(9))).status_code == 413


def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(connection):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    connection.send(request(1, *offer) + request(2, *offer) + request(3))
    assert [answer(connection) for _ in range(3)] == [-1, -2, -3]


@pytest.mark.parametrize(
    "data",
    [request(1, "Connection: close") + b"junk", request(1).replace(b"HTTP/1.1", b"HTTP/1.0")],
)
def test_a_connection_that_is_not_kept_alive(connection, data):
    connection.send(data)
    assert answer(connection) == -1
    assert connection.is_closed()


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01\x02\x00\x01",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        head("example.invalid:80", method="CONNECT"),
        head(PATH, "Content-Length: -1"),
        head(PATH, "Content-Length: 1", "Content-Length: 2"),
        head(PATH, "Content-Length: 1", "Transfer-Encoding: chunked"),
        head(PATH, "x-ms-client-request-id: a\rb"),
        head(PATH, "Transfer-Encoding: chunked") + b"zz\r\n",
    ],
)
def test_what_is_not_http_gets_a_400(connection, data):
    connection.send(data)
    assert connection.reply()[0] == 400
    assert connection.is_closed()


@pytest.mark.parametrize("ending", [b"\r\n\r\n", b""], ids=["complete", "endless"])
def test_headers_over_the_limit(connection, ending):
    connection.send(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 66_000 + ending)
    assert connection.reply()[0] == 431


def test_a_run_stops_when_its_caller_hangs_up(server):
    endless = b'{"inputs":{"steps":{"int64Data":[%d]}}}' % 2**62
    with RawConnection(server) as connection:
        connection.send(
            head("/v1/models/loop:predict", JSON, f"Content-Length: {len(endless)}") + endless
        )
        server.wait_until_busy()
    wait_until(server.is_idle)
