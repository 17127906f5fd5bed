"""A setting is tried on top of the model's own config, and the advice gives the same server."""

import re
import shlex

import httpx
import pytest

from onnxserve.cli.sizing.candidates import Candidate
from onnxserve.cli.sizing.config_edit import edited
from onnxserve.cli.sizing.own_server import OwnServer
from onnxserve.config.settings import Settings
from onnxserve.config.yaml_config import parse_yaml
from support.folders import catalog_of, put_model, write
from support.pipelines import put_chain, scaling
from support.text_models import put_text_model

THREADS = Candidate("session.intra_op_num_threads", 1)
OWN = "# Mine.\nsession: {intraOpNumThreads: 2, log_id: mine}\n"


def lone_file(home):
    put_model(home / "m.onnx", 1, external=True)
    write(home / "m.yaml", OWN)
    return home / "m.onnx", "", home / "m.yaml"


def file_in_a_version(home):
    put_model(home / "m/2/model.onnx", 1)
    write(home / "m/config.yaml", OWN)
    return f"m={home / 'm/2/model.onnx'}", "", home / "m/config.yaml"


def text_folder(home):
    put_text_model(home / "m")
    write(home / "m/config.yaml", OWN)
    return home / "m", "", home / "m/config.yaml"


def config_of_a_version(home):
    put_model(home / "m/2/model.onnx", 1)
    write(home / "m/config.yaml", OWN)
    write(home / "m/2/config.yaml", "session: {intra_op_num_threads: 3}")
    return home / "m", "", home / "m/2/config.yaml"


def triton_repository(home):
    write(home / "m/1/model.onnx", scaling(2))
    write(home / "m/config.pbtxt", "max_batch_size: 8")
    write(home / "m.yaml", OWN)
    put_chain(home / "chain", "m")
    return home, "m", home / "m/config.yaml"


def contents(home):
    return {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}


@pytest.mark.parametrize(
    "layout",
    [
        lone_file,
        *(
            pytest.param(each, marks=pytest.mark.full)
            for each in (file_in_a_version, text_folder, config_of_a_version, triton_repository)
        ),
    ],
)
def test_a_setting_wins_over_the_config_and_keeps_the_rest(layout, tmp_path):
    source, name, file = layout(home := tmp_path / "home")
    before = contents(home)
    server = OwnServer(Settings((str(source),)), {}, name, tmp_path)
    server.version_number = max(catalog_of(source).scan()["m"].versions)
    try:
        url, key, _ = server.start(THREADS)
        headers = {"authorization": f"Bearer {key}"}
        served = httpx.get(f"{url}/v1/models/m/metadata", headers=headers, trust_env=False).json()
    finally:
        server.stop()
    assert (served["session"]["intra_op_num_threads"], served["session"]["log_id"]) == (1, "mine")
    assert bool(served["task"]) == (layout is text_folder)
    assert contents(home) == before

    advice = server.advice(THREADS, ["onnxserve", "serve", str(source)])
    assert advice.startswith(f"# Save this as {file}.\n")
    file.write_text(advice)
    session = catalog_of(source).scan()["m"].versions[server.version_number].config.session
    assert (session.intra_op_num_threads, session.log_id) == (1, "mine")


def test_a_model_in_no_folder_of_the_users_gets_a_file_of_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = OwnServer(Settings(demo=True), {"demo": True}, "", tmp_path)
    server.version_number = 1
    advice = server.advice(Candidate("batching.mode", "off"), ["onnxserve", "serve", "--demo"])
    write(tmp_path / re.search(r"Save this as (\S+)\.\n", advice)[1], advice)
    command = shlex.split(re.search("Serve it with: (.*)", advice)[1])
    assert catalog_of(*command[2:]).scan()["iris"].versions[1].config.batching.mode == "off"


def test_a_long_config_is_not_printed_whole(tmp_path):
    put_model(tmp_path / "m.onnx", 1)
    write(tmp_path / "m.yaml", OWN + "features:\n" + "".join(f"- f{at}\n" for at in range(40)))
    server = OwnServer(Settings((str(tmp_path / "m.onnx"),)), {}, "", tmp_path)
    server.version_number = 1
    expected = {"session": {"intraOpNumThreads": 1, "log_id": "mine"}}
    assert parse_yaml(server.advice(THREADS, [])) == expected


@pytest.mark.parametrize(
    "own",
    [
        "",
        "# Nothing yet.\n",
        "batching:\n",
        "batching: safe\nlabels: [007, 1.10, true, no]\n",
        '\ufeff{"Batching": {"maxRows": 3, "pad": {"x": 0}}}',
    ],
)
def test_an_edit_changes_one_key(own, tmp_path):
    def config(content):
        put_model(tmp_path / "m.onnx", 1)
        write(tmp_path / "m.yaml", content)
        found = catalog_of(tmp_path / "m.onnx").scan()["m"].versions[1].config
        return found.batching.max_rows, found.batching.mode, found.batching.pad, found.labels

    before = config(own)
    after = config(edited(tmp_path / "m.yaml", Candidate("batching.max_rows", 8)))
    assert after == (8, *before[1:])
