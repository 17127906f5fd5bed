"""Samples, categories and paths are the operator's, until `publish` shows them to callers."""

import json

import pytest

from onnxserve.control.public_text import public_reason
from support import zoo
from support.folders import write
from support.server import Server, run_cli
from support.stubs import InferenceStub, PredictionStub, pb, v2_pb

CATEGORY, SAMPLE = "category@private.test", "sample@private.test"
SAMPLES = f"samples: [{{x: [{SAMPLE}]}}]"
NUMBERS = zoo.echo(1, ["n"])


def encoder(ignores_unknown):
    return zoo.from_text(f"""g (string[n] x) => (float[n, 2] y) {{
        y = ai.onnx.ml.OneHotEncoder <
            cats_strings = ["{CATEGORY}", "{SAMPLE}"], zeros = {int(ignores_unknown)}> (x) }}""")


STRICT, LENIENT = encoder(False), encoder(True)
# The model, its config, the one value of its example, and whether its categories are listed.
SERVED = {
    "strict": (STRICT, "", None, False),
    "lenient": (LENIENT, "", "text", False),
    "strict_sampled": (STRICT, SAMPLES, None, False),
    "lenient_sampled": (LENIENT, SAMPLES, "text", False),
    "cold": (LENIENT, f"{SAMPLES}\nwarmup: false", None, False),
    "shows_no_samples": (STRICT, "publish: [samples]", None, False),
    "shows_samples": (STRICT, f"{SAMPLES}\npublish: [samples]", SAMPLE, False),
    "shows_categories": (STRICT, f"{SAMPLES}\npublish: [categories]", CATEGORY, True),
    "shows_both": (STRICT, f"{SAMPLES}\npublish: [samples, categories]", SAMPLE, True),
    "with_a_path": (LENIENT, "session: {config_entries: {a.b: /private/cache}}", "text", False),
}
# The model, its config, and what callers still learn.
FAILED = {
    "mistyped": (NUMBERS, SAMPLES, "sample 1 failed"),
    "mapped": (NUMBERS, f"warmup: {{x: [{SAMPLE}]}}", "warmup is a mapping"),
    "misplaced": (NUMBERS, f"warmup: [{{x: [{SAMPLE}]}}]", "warmup is a list"),
    "bare": (NUMBERS, f"- x: [{SAMPLE}]", "the file is"),
    "repeated": (NUMBERS, f"samples: [{{x: {SAMPLE}, x: {SAMPLE}}}]", "duplicate key"),
    "starred": (NUMBERS, "samples: [{x: *private}]", "undefined alias"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    for name, (model, config, *_) in (SERVED | FAILED).items():
        zoo.save(model, folder / f"{name}.onnx")
        write(folder / f"{name}.yaml", config)
    with Server(folder) as server:
        server.folder = folder
        yield server


@pytest.mark.parametrize("name", SERVED)
def test_metadata_shows_what_is_published(served, name):
    *_, value, lists_categories = SERVED[name]
    metadata = served.http.get(f"/v1/models/{name}/metadata").json()
    listed = [{"input": "x", "column": 0, "values": [CATEGORY, SAMPLE]}]
    assert metadata["categories"] == (listed if lists_categories else [])
    if value is None:
        assert metadata["example"] is None
    else:
        path, body = metadata["example"].values()
        assert json.loads(body) == {"instances": [value]}
        assert served.http.post(path, content=body).is_success


def test_no_route_or_method_shows_anything_else(served):
    paths, replies = served.http.get("/openapi.json").json()["paths"], []
    inference, prediction = InferenceStub(served.channel), PredictionStub(served.channel)
    replies.append(str(inference.RepositoryIndex(v2_pb.RepositoryIndexRequest())))
    for name in (each for each in SERVED | FAILED if not each.startswith("shows_")):
        for path, methods in paths.items():
            for method in methods:
                for body in ("{}", '{"instances": ["unknown"]}') if method == "post" else ("",):
                    target = path.format(name=name, version=1, label="stable")
                    replies.append(served.http.request(method, target, content=body).text)
        for call in (
            inference.ModelMetadata.future(v2_pb.ModelMetadataRequest(name=name)),
            inference.ModelConfig.future(v2_pb.ModelConfigRequest(name=name)),
            prediction.GetModelMetadata.future(pb.GetModelMetadataRequest(model_name=name)),
        ):
            replies.append(str(call.exception() or call.result()))
    assert [reply for reply in replies if "private" in reply] == []


@pytest.mark.parametrize("name", FAILED)
def test_callers_learn_what_failed_and_the_log_has_the_rest(served, name):
    reason = served.http.get(f"/v1/models/{name}/metadata").json()["error"]
    assert FAILED[name][2] in reason and "the server's log has more" in reason
    served.wait_for_log(f"'{name}'")
    (logged,) = [line for line in served.errors().splitlines() if f"'{name}'" in line]
    assert "private" in logged


def test_local_commands_use_what_is_not_published(served):
    assert "@private.test" in served.output().partition("Try it:")[2]
    files = [served.folder / f"{name}.onnx" for name in ("strict", "strict_sampled", "mistyped")]
    inspected = run_cli("inspect", *files, "--json")
    examples = {each["name"]: each["example"] for each in json.loads(inspected.stdout)}
    for name, value in (("strict", CATEGORY), ("strict_sampled", SAMPLE)):
        assert examples[name]["works"] and value in examples[name]["command"]
    assert SAMPLE in inspected.stderr


@pytest.mark.parametrize(
    ("reason", "shown"),
    [
        ("in a probe, a merged run failed: idx=4711", "in a probe, a merged run failed"),
        ("cannot open '/home/a b/lib.so': no such file", "cannot open 'lib.so': no such file"),
        ("serve a=/srv/year=2/a.onnx b=/srv/b.onnx", "serve a=a.onnx b=b.onnx"),
        ("1/model.onnx is empty", "1/model.onnx is empty"),
    ],
)
def test_a_reason_loses_other_callers_values_and_its_folders(reason, shown):
    assert public_reason(reason) == shown


def test_a_reason_keeps_each_files_name_and_loses_a_defaults_value():
    both = "/srv/my models/dup/model.onnx and /srv/my models/dup.onnx have the same name"
    assert public_reason(both) == "model.onnx and dup.onnx have the same name"
    assert "zed" not in public_reason("defaults: input 'a' is the text 'zed'; expected a number")
