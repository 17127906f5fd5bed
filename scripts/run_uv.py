"""Runs uv with pip's settings for indexes and certificates, which uv does not read by itself."""

import ast
import os
import subprocess
import sys

from uv import find_uv_bin

UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "timeout": "UV_HTTP_TIMEOUT",
    "default-timeout": "UV_HTTP_TIMEOUT",
}
LIKE_PIP = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_PYTHON_DOWNLOADS": "never"}


def variables_from_pip() -> dict[str, str]:
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = dict(line.split("=", 1) for line in listing.splitlines())
    return {
        variable: " ".join(ast.literal_eval(settings[key]).split())
        for section in ("global", "install", ":env:")  # The last one wins.
        for name, variable in UV_VARIABLES.items()
        if (key := f"{section}.{name}") in settings
    }


if __name__ == "__main__":
    environment = LIKE_PIP | variables_from_pip() | dict(os.environ)
    os.execve(find_uv_bin(), ["uv", *sys.argv[1:]], environment)
