"""A variable that was meant to guard the server, and does not, stops the start."""

import argparse
import os

import pytest

from onnxserve.cli import serve
from onnxserve.config.guard_variables import check_guard_variables
from onnxserve.core.errors import StartupFailed
from support.server import FREE_PORTS, run_cli


@pytest.fixture(params=["false", "true"], ids=["plain", "container"])
def read(request, monkeypatch):
    def settings_with(variables, *flags):
        monkeypatch.setattr(os, "environ", {"ONNXSERVE_CONTAINER": request.param} | variables)
        parser = argparse.ArgumentParser()
        serve.add_arguments(parser)
        arguments = parser.parse_args(["--demo", *flags])
        settings = serve.read_settings(arguments)
        check_guard_variables(settings, vars(arguments), os.environ)
        return settings

    return settings_with


def test_the_command_refuses_an_empty_key():
    env = {"ONNXSERVE_API_KEY": "", "ONNXSERVE_CONTAINER": "true"}
    result = run_cli("--demo", *FREE_PORTS, env=env)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "ONNXSERVE_API_KEY is empty" in result.stderr


@pytest.mark.parametrize(
    "flag",
    [
        *("api-key", "api-key-file", "admin-token", "admin-token-file"),
        *("tls-cert", "tls-key", "tls-client-ca"),
    ],
)
def test_nothing_that_guards_may_be_empty(read, flag):
    variable = f"ONNXSERVE_{flag.upper().replace('-', '_')}"
    for text in ("", " \t\n"):
        with pytest.raises(StartupFailed, match=f"{variable} is empty"):
            read({variable: text})
        with pytest.raises(StartupFailed, match=f"--{flag} is empty"):
            read({}, f"--{flag}={text}")


@pytest.mark.parametrize("text", [",", " , ", "k,", '""', "''", "${KEY}", "$(KEY)"])
def test_what_a_missing_secret_leaves_is_no_key(read, text):
    for variable in ("ONNXSERVE_API_KEY", "ONNXSERVE_ADMIN_TOKEN"):
        with pytest.raises(StartupFailed, match=variable):
            read({variable: text})


def test_a_flag_wins_over_an_empty_variable(read):
    assert read({"ONNXSERVE_API_KEY": ""}, "--api-key=k").api_keys == ("k",)


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        *(
            (f"ONNXSERVE_{name}", "API_KEY")
            for name in ("API_KEYS", "APIKEY", "API_KYE", "KEY", "API_TOKEN", "PASSWORD")
        ),
        *((f"{name}_API_KEY", "API_KEY") for name in ("ONNX_SERVE", "ONNXSERVER", "onnxserve")),
        ("ONNXSERVE_API_KEY ", "API_KEY"),
        ("ONNXSERVE_API_KEYS_FILE", "API_KEY_FILE"),
        ("ONNXSERVE_SSL_CERTFILE", "TLS_CERT"),
        ("ONNXSERVE_CLIENT_CA", "TLS_CLIENT_CA"),
        ("ONNXSERVE_ALLOWED_HOSTS", "ALLOWED_HOST"),
        ("ONNXSERVE_ADRESS", "ADDRESS"),
    ],
)
def test_a_misspelt_guard_is_refused(read, variable, meant):
    with pytest.raises(StartupFailed, match=f"{variable}.*rename it to ONNXSERVE_{meant},") as seen:
        read({variable: "hidden", "ONNXSERVE_ADDRESS": "0.0.0.0"})
    assert "hidden" not in str(seen.value)


def test_other_variables_are_left_alone(read):
    names = [
        *("SERVICE_HOST", "PORT", "PORT_8001_TCP", "API_PORT", "AUTH_SERVICE_PORT_HTTP"),
        *("URL", "TLS_CA", "KEEP", "MAX_TOKENS_SEEN", "ADMIN_KEY"),
    ]
    others = {f"ONNXSERVE_{name}": "x" for name in names} | {"API_KEY": "x"}
    assert read(others | {"ONNXSERVE_CORS_ORIGIN": ""}).api_keys == ()
    assert read({"ONNXSERVE_KEY": "k"}, "--api-key=k").api_keys == ("k",)
