"""Makes a server's TLS context from PEM text, so that no worker needs the files."""

import contextlib
import ssl
from collections.abc import Iterator

from onnxserve.control.messages import TlsFiles
from onnxserve.control.scratch import memory_file


class UnusableTls(Exception):
    """The message names the flags and the cause."""


def server_context(tls: TlsFiles) -> ssl.SSLContext:
    """Raises UnusableTls."""
    context, flags = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--tls-cert and --tls-key"
    try:
        with _as_path(tls.cert) as cert, _as_path(tls.key) as key:
            # With no password given, an encrypted key would be asked for on the terminal.
            context.load_cert_chain(cert, key, password="")
        flags = "--tls-client-ca"
        if tls.client_ca is not None:
            with _as_path(tls.client_ca) as client_ca:
                context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        reason = (error.reason or "not an unencrypted PEM file").lower().replace("_", " ")
        raise UnusableTls(f"cannot use {flags}: {reason}") from None
    except OSError as error:
        raise UnusableTls(f"cannot use {flags}: {error.strerror}") from None
    return context


@contextlib.contextmanager
def _as_path(content: bytes) -> Iterator[str]:
    """Python's `ssl` reads a key only from a path."""
    with memory_file() as file:
        file.write(content)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
