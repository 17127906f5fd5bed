"""Claims both ports before any worker starts, and holds them while workers come and go."""

import socket
from dataclasses import dataclass
from typing import Any

from onnxserve.config.settings import Settings
from onnxserve.core.errors import StartupFailed, quoted

_BACKLOG = 2048


@dataclass(frozen=True, slots=True)
class Ports:
    """They listen, so that connections wait through a worker's restart."""

    http: socket.socket
    grpc: socket.socket  # For grpcio, which cannot adopt it, it is only bound.

    def close(self) -> None:
        self.http.close()
        self.grpc.close()


def claim_ports(settings: Settings) -> Ports:
    try:
        family, *_, address = socket.getaddrinfo(settings.address, 0, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise StartupFailed(f"--address {quoted(settings.address)} is not an address") from None
    http = _bind(family, _with_port(address, settings.http_port), "http")
    http.listen(_BACKLOG)
    grpc = _bind(family, _with_port(address, settings.grpc_port), "grpc")
    if settings.grpc_engine != "grpcio":
        grpc.listen(_BACKLOG)
        return Ports(http, grpc)
    # grpcio would share a port with another server without a word, so it was first bound alone.
    with grpc:
        grpc_address = grpc.getsockname()
    return Ports(http, _bind(family, grpc_address, "grpc", is_shared=True))


def host_and_port(bound: socket.socket, *, to_connect: bool = False) -> str:
    """With `to_connect`, an address that stands for all interfaces becomes loopback."""
    host, port = bound.getsockname()[:2]
    if to_connect:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(ports: Ports, settings: Settings) -> str:
    """For a caller on this machine."""
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://{host_and_port(ports.http, to_connect=True)}"


def _with_port(address: tuple[Any, ...], port: int) -> tuple[Any, ...]:
    return (address[0], port, *address[2:])


def _bind(
    family: int, address: tuple[Any, ...], flag: str, *, is_shared: bool = False
) -> socket.socket:
    bound = socket.socket(family, socket.SOCK_STREAM)
    # Connections of a server that has just stopped must not block the port.
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise StartupFailed(
            f"cannot listen on {address[0]} port {address[1]} (--{flag}-port): {error.strerror}"
        ) from None
    if is_shared:
        # While this is set, a socket that is not listening keeps no other server out.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return bound
