"""The image's health check: exits with 0 if the server in this container is ready."""

import http.client
import socket
import ssl
import sys
from urllib.parse import urlsplit

from onnxserve.cli.container import URL_FILE

_TIMEOUT_S = 4


def problem() -> str:
    url = urlsplit(URL_FILE.read_text())
    if url.scheme == "tcp":  # It asks for a client certificate, and this check has none.
        socket.create_connection((url.hostname, url.port or 0), _TIMEOUT_S).close()
        return ""
    connection = http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_S)
    if url.scheme == "https":
        # The certificate is for the server's public name, and this goes over loopback.
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(url.netloc, timeout=_TIMEOUT_S, context=context)
    connection.request("GET", "/v2/health/ready")
    return "" if connection.getresponse().status == 200 else "the server is not ready"


if __name__ == "__main__":
    try:
        sys.exit(problem() or 0)
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"the server cannot be reached: {error}")
