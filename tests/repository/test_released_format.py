"""What users stored with commit b21644d still opens whole.

`released/` is frozen: add to it, and change nothing in it. That commit's server wrote `uploaded`.
Each model multiplies its input by a number of its own.
"""

import shutil
from pathlib import Path

import pytest

from support.folders import catalog_of, write
from support.refusals import checked
from support.server import Server

RELEASED = Path(__file__).with_name("released")
FIRST_VERSIONS = "lone folder only hub picked several_files external short_labels"
FACTORS = {(name, 1): factor for factor, name in enumerate(FIRST_VERSIONS.split(), start=1)}
FACTORS |= {("uploaded", 5): 9, ("versions", 2): 12, ("versions", 3): 13}
FACTORS |= {("triton", 1): 21, ("triton", 3): 23}


@pytest.fixture(scope="module")
def http():
    flags = ("--config=defaults.yaml", "--api-key-file=keys.txt", "--exit-on-error")
    with Server("models", *flags, cwd=RELEASED) as server:
        server.http.headers["authorization"] = "Bearer first-key"
        yield server.http


def predict(http, model, row):
    reply = http.post(f"/v1/models/{model}:predict", json={"instances": [row]})
    return checked(reply).json()["predictions"][0]


def test_every_model_answers(http):
    listed = http.post("/v2/repository/index", json={"ready": True}).json()
    assert {(each["name"], int(each["version"])) for each in listed} == set(FACTORS)
    for (name, version), factor in FACTORS.items():
        answer = predict(http, f"{name}/versions/{version}", [1, 2, 3])
        assert answer == [factor, 2 * factor, 3 * factor], name


@pytest.mark.parametrize(
    ("name", "labels", "log_id"),
    [
        ("lone", ["red", "green", "blue"], "shared"),
        ("folder", ["cat", "guinea pig", "Élan"], "kept"),
        ("picked", ["no", "maybe", "yes"], "shared"),
        ("triton", ["low", "middle", "high"], "over"),
    ],
)
def test_labels_and_sessions(http, name, labels, log_id):
    metadata = http.get(f"/v1/models/{name}/metadata").json()
    assert metadata["signature"]["outputs"][0]["labels"] == labels
    assert metadata["session"]["log_id"] == log_id


def test_features_defaults_and_aliases(http):
    assert predict(http, "lone", {"b": 2, "a": 1}) == [1, 2, 10]
    assert predict(http, "folder", {"row": [1, 2, 3]}) == [2, 4, 6]


@pytest.mark.parametrize(("key", "status"), [("second-key", 200), ("# One on each line.", 401)])
def test_the_key_file(http, key, status):
    assert http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code == status


def test_scripts_beside_the_graphs_change_nothing(tmp_path):
    models = shutil.copytree(RELEASED / "models", tmp_path / "models")
    (models / "lone.onnx").unlink()  # Now only folders show that it is a repository.

    def served():
        return {
            (name, number): (version.files.path, version.config.kind)
            for name, listing in catalog_of(models, "--allow-python").scan().items()
            for number, version in listing.versions.items()
            if name != "2024"
        }

    before = served()
    assert before.keys() >= FACTORS.keys() - {("lone", 1)}
    for folder in [*filter(Path.is_dir, models.rglob("*")), models / "2024", models]:
        write(folder / "model.py", "raise SystemExit")
    assert served() == before
