"""Labels as people save them give each class its own, or a message that names the cause."""

import json

import pytest

from onnxserve.config.layers import model_config
from onnxserve.core.element_types import FLOAT32, INT64
from onnxserve.core.errors import LoadFailed
from onnxserve.core.signature import OutputSpec, Signature
from onnxserve.core.value_types import TensorType
from onnxserve.models.labels import unused_labels
from onnxserve.models.public_signature import public_signature
from onnxserve.repository.config_files import read_model_config
from support.folders import write

ABC = ("a", "b c", "d")
CONFIGS = {
    "unnamed": ("config.yaml", "labels: labels.txt"),
    "named": ("config.yaml", "labels: {y: labels.txt}"),
    "triton": ("config.pbtxt", 'output { name: "y" label_filename: "labels.txt" }'),
}


@pytest.fixture
def labels_of(tmp_path):
    """For a classifier with scores `y`, and the number of the winning class."""

    def read(config, content="", shape=("n", 3), output="y", zipmap=()):
        write(tmp_path / "labels.txt", content)
        name, text = CONFIGS.get(config, ("config.yaml", config))
        file = read_model_config(write(tmp_path / name, text))
        assert not file.problem
        outputs = [
            OutputSpec("winner", TensorType(INT64, ("n",))),
            OutputSpec("y", TensorType(FLOAT32, shape), zipmap, zipmap),
        ]
        signature = public_signature(Signature((), outputs), model_config(file.layer))
        read.warnings = list(unused_labels(signature.outputs, model_config(file.layer)))
        return signature.outputs[output].labels

    return read


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("content", "labels"),
    [
        (" a\t\nb c \u00a0\nd", ABC),
        ("a\r\nb c\r\nd\r\n\r\n".encode("utf-8-sig"), ABC),
        ("a\rb c\rd\r".encode("utf-16"), ABC),
        ("\na\n\nb c\n  \nd\n", ABC),
        ("a\n\nd\n\n", ("a", "", "d")),
        ("a\n\x0c\n \n", ("a", "\x0c", " ")),
    ],
)
def test_a_file_as_it_was_saved(labels_of, config, content, labels):
    assert labels_of(config, content) == labels


def test_a_code_page_is_never_guessed(tmp_path):
    write(tmp_path / "labels.txt", "tea\r\ncafé\r\n".encode("cp1252"))
    problem = read_model_config(write(tmp_path / "config.yaml", "labels: labels.txt")).problem
    assert "labels.txt is not UTF-8 or UTF-16 text, in line 2; save it as UTF-8" in problem


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    "shape", [("n", 3, 1, 1), (3,), ("n", "length", 3), ("n", "classes"), None]
)
def test_where_the_classes_may_lie(labels_of, config, shape):
    assert labels_of(config, "a\nb c\nd\n\n\n", shape) == ABC


@pytest.mark.parametrize("shape", [("n", 3), ("n", 3, 1, 1), ("n", "length", 3)])
@pytest.mark.parametrize("content", ["Species\na\nb\nc", "Species\n\na\nb\nc", "a\nb", "a,b,c", ""])
def test_a_wrong_count_is_never_used(labels_of, shape, content):
    count = len(content.splitlines())
    for config in ("unnamed", "named"):
        with pytest.raises(LoadFailed, match=f"labels lists {count} classes"):
            labels_of(config, content, shape)
    assert labels_of("triton", content, shape) == ()
    assert f"labels lists {count} classes" in labels_of.warnings[0]


def test_inline_labels_stay_as_they_were_written(labels_of):
    assert labels_of("labels: [007, 1.10, true]") == ("007", "1.10", "true")
    assert labels_of("labels: {y: [1, -2, ' x']}") == (1, -2, " x")
    assert labels_of("labels: {0: 1e3, 1: 0x1F, 2: 1_0}") == ("1e3", "0x1F", "1_0")
    assert labels_of("labels: {winner: [a, b]}", output="winner") == ("a", "b")
    with pytest.raises(LoadFailed, match="4 classes, from 'a' to 'd'"):
        labels_of(f"labels: {json.dumps({'y': list('abcd')})}")


def test_the_keys_of_a_zipmap_must_differ(labels_of):
    with pytest.raises(LoadFailed, match="repeats '1'"):
        labels_of("labels: [1, '1', b]", zipmap=(0, 1, 2))
