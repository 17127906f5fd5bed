"""The image's health check: exits with 0 if the server in this container is ready."""

import socket
import sys

import httpx

from onnxserve.cli.container import URL_FILE

_TIMEOUT_S = 4


def problem() -> str:
    url = httpx.URL(URL_FILE.read_text())
    if url.scheme == "tcp":  # It asks for a client certificate, and this check has none.
        socket.create_connection((url.host, url.port or 0), _TIMEOUT_S).close()
        return ""
    # This goes over loopback: a proxy cannot reach that, and the certificate is for another name.
    reply = httpx.get(
        url.join("/v2/health/ready"), timeout=_TIMEOUT_S, verify=False, trust_env=False
    )
    return "" if reply.status_code == 200 else "the server is not ready"


if __name__ == "__main__":
    try:
        sys.exit(problem() or 0)
    except (OSError, httpx.HTTPError) as error:
        sys.exit(f"the server cannot be reached: {error}")
