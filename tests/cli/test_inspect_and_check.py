"""`onnxserve inspect` and `onnxserve check`."""

import json

import onnxruntime

from support import zoo
from support.doc_examples import aimed_at
from support.folders import write
from support.programs import run
from support.server import run_cli

LARGE = "g (float[n, 3, 20, 20] x, bool[1] flag) => (float[n, 3, 20, 20] y) { y = Neg(x) }"


def test_inspect_gives_curl_lines_that_work_and_says_where_it_cannot(start_server, tmp_path):
    large = zoo.from_text(LARGE)
    large.metadata_props.add(key="notes", value="\x1b[2J" + "x" * 5000)
    zoo.save(large, tmp_path / "it's large.onnx")
    zoo.save(zoo.PICKY, tmp_path / "picky.onnx")
    zoo.save(zoo.PICKY, tmp_path / "sampled.onnx")
    write(tmp_path / "sampled.yaml", "samples: [{x: ['1']}]")

    text = run_cli("inspect", tmp_path).stdout
    assert "float32[n, 3, 20, 20]" in text and "ai.onnx 21" in text and "batching o" in text
    assert "(5,004 characters)" in text and "\x1b" not in text
    assert text.count("Made-up input fails") == 1

    models = {
        each["name"]: each for each in json.loads(run_cli("inspect", tmp_path, "--json").stdout)
    }
    assert len(models["it's large"]["properties"]["notes"]) == 5004
    assert models["sampled"]["size_bytes"] == (tmp_path / "sampled.onnx").stat().st_size
    server = start_server(tmp_path)
    for name, model in models.items():
        command = aimed_at(server, model["example"]["command"])
        works = "error" not in json.loads(run("sh", "-c", command))
        assert works == model["example"]["works"] == (name != "picky")


def test_check_reports_every_problem(tmp_path):
    zoo.write(tmp_path, "scalar")
    zoo.save(zoo.PICKY, tmp_path / "picky.onnx")
    good = run_cli("check", tmp_path)
    assert (good.returncode, good.stdout.splitlines()[-1]) == (0, "2 ready, 0 failed")
    assert good.stdout.count("has not been seen to run") == 1

    write(tmp_path / "broken.onnx", "nothing")
    write(tmp_path / "picky.yaml", "samples: [{x: [unseen]}]")
    zoo.save(zoo.MODELS["scalar"], tmp_path / "scalar/model.onnx")
    bad = run_cli("check", tmp_path)
    assert (bad.returncode, bad.stdout.splitlines()[-1]) == (1, "0 ready, 3 failed")
    assert all(words in bad.stdout for words in ("broken:", "sample 1 failed", "the same name"))


def test_nothing_to_look_at_is_a_failure(refusal, tmp_path):
    for command in ("check", "inspect"):
        result = run_cli(command, tmp_path)
        assert result.returncode == 1 and "no model was found" in result.stdout + result.stderr
    assert "name a model file" in refusal("inspect")


def test_version_and_help():
    version = run_cli("--version").stdout
    assert f"onnxruntime {onnxruntime.__version__}" in version and "CPUExecutionProvider" in version
    listing = run_cli("help").stdout
    assert all(f"\n  {name} " in listing for name in ("inspect", "check", "predict"))
