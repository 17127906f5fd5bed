"""How flags and their variables become settings."""

import argparse
import dataclasses
import os
import pickle
import sys

import pytest

from onnxserve.cli import serve
from onnxserve.config.flags import flags_of, read_flags
from onnxserve.config.settings import Settings
from onnxserve.core.errors import StartupFailed
from support.folders import write
from support.programs import run


@pytest.fixture
def read(monkeypatch):
    def settings_with(*flags, **variables):
        monkeypatch.setattr(os, "environ", {f"ONNXSERVE_{k}": v for k, v in variables.items()})
        parser = argparse.ArgumentParser()
        serve.add_arguments(parser)
        return serve.read_settings(parser.parse_args(flags))

    return settings_with


@pytest.mark.parametrize(
    "flag", [flag for flag in flags_of(Settings) if flag.default], ids=lambda flag: flag.name
)
def test_the_default_in_the_help_is_the_default(read, flag):
    assert read(f"--{flag.keyword}={flag.default}") == Settings()
    assert read(**{flag.keyword.upper(): flag.default}) == Settings()


@pytest.mark.parametrize("flag", list(flags_of(Settings)), ids=lambda flag: flag.name)
def test_every_flag_refuses_in_its_own_words(flag):
    with pytest.raises(StartupFailed, match=f"^--{flag.name} is .*; expected "):
        read_flags(Settings, {flag.keyword: [[]]})


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--http-port=1.0"], {}, "--http-port is '1.0'; expected a whole number from 0 to 65535"),
        (["--http-port=x", "--http-port=1"], {}, "--http-port is 'x'"),
        (["--workers=0"], {}, "--workers is '0'; expected auto, or a whole number of 1 or more"),
        (["--request-timeout=nan"], {}, "expected a number of seconds greater than 0"),
        (["--execution-providers=cpu,cdua"], {}, "is 'cdua'; expected one of cpu,"),
        (["--max-buffered-bytes=1MiB"], {}, "must be at least --max-request-bytes"),
        ([], {"DEMO": "t"}, "ONNXSERVE_DEMO is 't'; expected true or false"),
        ([], {"LOG_LEVEL": "warn"}, "(did you mean 'warning'?)"),
        ([], {"INTRA_OP_NUM_THREADS": "-1"}, "ONNXSERVE_INTRA_OP_NUM_THREADS is '-1'"),
        ([], {"ALLOWED_HOST": "a,,b"}, "ONNXSERVE_ALLOWED_HOST is a list with an empty item"),
    ],
)
def test_a_bad_value(read, flags, variables, message):
    with pytest.raises(StartupFailed) as refused:
        read(*flags, **variables)
    assert message in str(refused.value)


def test_only_a_variable_is_a_list_with_commas(read):
    assert read(CORS_ORIGIN=" a, [b] ").cors_origins == ("a", "[b]")
    given = read("--cors-origin=a,b", "--cors_origin=c", CORS_ORIGIN="d")
    assert given.cors_origins == ("a,b", "c")


def test_flags_for_every_model_take_the_forms_of_their_keys(read):
    settings = read("--batching=OFF", "--num_http_threads=3", INTRA_OP_NUM_THREADS="0")
    assert settings.model_defaults == {
        "batching": {"mode": "off"},
        "session": {"intra_op_num_threads": 0},
        "pool": {"concurrency": 3},
    }


def test_a_hosting_service_gives_way_to_variables_and_flags(monkeypatch):
    hosted = {"AIP_HTTP_PORT": "1", "AIP_HEALTH_ROUTE": "/up", "MODEL_ABSOLUTE_PATH": "m.onnx"}
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    for variable, flags, port in ((" ", [], 1), ("2", [], 2), ("2", ["--http-port=3"], 3)):
        monkeypatch.setattr(os, "environ", hosted | {"ONNXSERVE_HTTP_PORT": variable})
        settings = serve.read_settings(parser.parse_args(["--container", "--model-name=m", *flags]))
        assert (settings.http_port, settings.health_route) == (port, "/up")
        assert str(settings.model_path) == "m.onnx"


def test_secrets_are_never_shown(read, tmp_path):
    file = write(tmp_path / "keys", "hidden-2\n")
    settings = read("--api-key=hidden-1", f"--api-key-file={file}", ADMIN_TOKEN_FILE=str(file))
    assert (settings.api_keys, settings.admin_tokens) == (("hidden-1", "hidden-2"), ("hidden-2",))
    assert "hidden" not in repr(settings)
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert dataclasses.replace(settings, api_keys=("k",)).api_keys == ("k",)
    write(file, "hidden 3\n")
    for flag in ("--api-key=hidden 3", "--admin-token=hidden 3", f"--api-key-file={file}"):
        with pytest.raises(StartupFailed) as refused:
            read(flag)
        assert "hidden" not in str(refused.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_key_file_as_it_was_saved(read, tmp_path, encoding):
    file = write(tmp_path / "keys", "# Café\r\none \r\n\r\ntwo\r\n".encode(encoding))
    assert read(f"--api-key-file={file}").api_keys == ("one", "two")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("one\n# Café\n".encode("cp1252"), "not UTF-8 or UTF-16 text, in line 2"),
        ("one\n\nt wo\n", "line 3 must be printable ASCII without spaces"),
        ("# Empty.\n", "it has none"),
    ],
)
def test_a_bad_key_file_is_told_the_cause(read, tmp_path, content, cause):
    with pytest.raises(StartupFailed, match=cause):
        read(f"--api-key-file={write(tmp_path / 'keys', content)}")


def test_what_only_reads_settings_does_not_wait_for_pydantic():
    modules = "onnxserve.control.messages, onnxserve.cli.main, onnxserve.cli.healthcheck"
    run(sys.executable, "-c", f"import sys, {modules}; assert 'pydantic_core' not in sys.modules")
