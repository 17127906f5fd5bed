"""Stops a start whose environment was meant to guard the server, and does not."""

import difflib
import re
from collections.abc import Mapping

from onnxserve.config.flags import flags_of
from onnxserve.config.settings import Settings
from onnxserve.core.errors import StartupFailed, quoted

_FLAGS = list(flags_of(Settings))
_NEVER_EMPTY = ("api-key", "admin-token", "tls-")
_OURS = re.compile(r"ONNX_?SERVER?_(.+)")
# Kubernetes and Docker's links set these for a service whose name starts with `onnxserve`.
_SERVICE_LINK = re.compile(r"(^|_)(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?|ENV_\w+)$")
_OF_PREDICT = "ONNXSERVE_TLS_CA"
# What other servers call these settings. The first that fits wins.
_OTHER_WORDS = {
    "admin-token": "ADMIN",
    "tls-client-ca": "CLIENT_?(CA|CERT)|MTLS|(^|_)CA(_|$)",
    "tls-cert": "TLS|SSL|CERT",
    "api-key": "KEY|TOKENS?($|_FILE)|SECRET|PASSWORD|AUTH|BEARER",
    "address": "^(BIND|LISTEN)",
}


def check_guard_variables(
    settings: Settings, given: Mapping[str, object], environment: Mapping[str, str]
) -> None:
    """`given` has the flags' values by keyword, as for `read_flags`."""
    for flag in _FLAGS:
        is_read = flag.variable in environment and not given.get(flag.keyword)
        # This is what a secret that was not found leaves behind, in a shell or a compose file.
        if (
            is_read
            and flag.name.startswith(_NEVER_EMPTY)
            and not environment[flag.variable].strip()
        ):
            raise StartupFailed(
                f"{flag.variable} is empty; give it a value, or unset it to serve without one"
            )
    is_guarded_by = {
        **dict.fromkeys(("api-key", "api-key-file"), bool(settings.api_keys)),
        **dict.fromkeys(("tls-cert", "tls-key"), bool(settings.tls_cert)),
        "tls-client-ca": bool(settings.tls_client_ca),
        "allowed-host": bool(settings.allowed_hosts or settings.api_keys),
        "address": settings.address not in ("0.0.0.0", "::"),
    }
    variables = {flag.name: flag.variable for flag in _FLAGS}
    for unknown in sorted(environment.keys() - {*variables.values(), _OF_PREDICT}):
        if not is_guarded_by.get(meant := _flag_meant_by(unknown), True):
            raise StartupFailed(
                f"the variable {quoted(unknown)} is not read, which would leave the server open; "
                f"rename it to {variables[meant]}, or unset it"
            )


def _flag_meant_by(variable: str) -> str:
    """Its name, or nothing."""
    ours = _OURS.fullmatch(variable.strip().upper().replace("-", "_"))
    if not ours or _SERVICE_LINK.search(ours[1]):
        return ""
    names = [flag.name for flag in _FLAGS]
    close = difflib.get_close_matches(ours[1].lower().replace("_", "-"), names, 1, cutoff=0.82)
    akin = (name for name, words in _OTHER_WORDS.items() if re.search(words, ours[1]))
    return close[0] if close else next(akin, "")
