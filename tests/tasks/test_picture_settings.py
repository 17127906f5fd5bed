"""From each exporter's files, and from a config, to the tensor that the graph gets."""

import re

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from onnxserve.analysis.signature import read_properties, read_signature
from onnxserve.config.checks import ConfigError
from onnxserve.config.layers import model_config, model_layer
from onnxserve.config.model_config import Folder
from onnxserve.config.task_files import COPIED_TASK_FOLDER
from onnxserve.core.errors import LoadFailed
from onnxserve.models.public_signature import public_signature
from onnxserve.schemas.model_file import read_outline
from onnxserve.tasks.loading import load_task
from support.pictures import COLOURS, echo, encoded, noise, put_picture_model
from support.server import ROOT

PHOTO = noise(37, 20)
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.25, 0.2]
NORMAL = {"image_mean": MEAN, "image_std": STD}
TIMM = {"input_size": [3, 8, 8], "crop_pct": 0.8, "mean": MEAN, "std": STD}
CUBIC, LINEAR = Image.Resampling.BICUBIC, Image.Resampling.BILINEAR


@pytest.fixture
def load(tmp_path):
    def load(graph=COLOURS, config="", properties=None, processor=None, architecture=None):
        given = {"preprocessor_config.json": processor, "config.json": architecture}
        files = {f"{COPIED_TASK_FOLDER}/{name}": each for name, each in given.items() if each}
        path = put_picture_model(tmp_path, graph, None, files, properties) / "model.onnx"
        outline = read_outline(path)
        settings = model_config(model_layer(YAML(typ="safe").load(config), Folder(tmp_path)))
        graph = read_signature(outline, {each.name: ("", ()) for each in outline.graph.output})
        return load_task(
            path, public_signature(graph, settings), read_properties(outline), settings
        )

    return load


def tensor_of(model, image=PHOTO):
    return model.tensor_of(model.open(encoded(image), ""))[0]


def normalised(image):
    return ((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1)


def processor(kind, **members):
    return {"processor": {"image_processor_type": f"{kind}ImageProcessorFast", **NORMAL, **members}}


@pytest.mark.parametrize(
    ("files", "size", "resample", "crop"),
    [
        (
            {"processor": NORMAL | {"size": 8}, "architecture": {"model_type": "vit"}},
            (8, 8),
            LINEAR,
            None,
        ),
        (processor("ViT", size={"height": 6, "width": 9}, resample=3), (9, 6), CUBIC, None),
        (processor("ConvNext", size=8, crop_pct=0.7), (20, 11), CUBIC, (6, 1, 14, 9)),
        (
            processor("CLIP", size={"shortest_edge": 10}, crop_size=7),
            (18, 10),
            CUBIC,
            (5, 1, 12, 8),
        ),
        (processor("Detr", size={"shortest_edge": 10, "longest_edge": 30}), (18, 10), LINEAR, None),
        (processor("Detr", size=10, max_size=15), (15, 8), LINEAR, None),
        # torchvision rounds half a pixel to the even one, where transformers drops it.
        (
            {"architecture": {"pretrained_cfg": TIMM | {"crop_pct": 0.7}}},
            (20, 11),
            CUBIC,
            (6, 2, 14, 10),
        ),
        (
            {"architecture": {"pretrained_cfg": TIMM | {"crop_mode": "squash"}}},
            (10, 10),
            CUBIC,
            (1, 1, 9, 9),
        ),
        (
            {"config": f"image: {{resize: 10, size: 8, scale: 1/255, mean: {MEAN}, std: {STD}}}"},
            (18, 10),
            LINEAR,
            (5, 1, 13, 9),
        ),
    ],
)
def test_resizing_cropping_and_normalising(load, files, size, resample, crop):
    expected = PHOTO.resize(size, resample).crop(crop)
    np.testing.assert_allclose(tensor_of(load(echo(), **files)), normalised(expected), atol=1e-5)


def test_a_graph_of_another_size_crops_the_same_share(load):
    model = load(echo("float[n, 3, 16, 16]"), architecture={"pretrained_cfg": TIMM})
    np.testing.assert_allclose(tensor_of(model), normalised(PHOTO.crop((10, 2, 26, 18))), atol=1e-5)


def test_layouts_and_channels(load):
    model = load(echo("float16[20, 37, 3]"), "image: {scale: 1, mean: [1, 2, 3], channels: bgr}")
    tensor = tensor_of(model)
    assert tensor.dtype == np.float16
    np.testing.assert_array_equal(tensor, np.asarray(PHOTO)[..., ::-1] - np.array([1, 2, 3]))
    model = load(echo("float[1, 1, 20, 37]"), "image: {scale: -1, mean: -255}")
    np.testing.assert_array_equal(tensor_of(model)[0], 255 - np.asarray(PHOTO.convert("L")))


def test_letterboxing_takes_neighbours_without_smoothing(load):
    metadata = {"stride": 2, "names": {0: "a"}, "task": "segment", "imgsz": [8, 8]}
    model = load(echo(), properties=metadata)
    stripes = Image.fromarray(np.uint8([[0, 0, 200, 0] * 8] * 12))
    np.testing.assert_allclose(
        tensor_of(model, stripes)[0] * 255, [[100] * 8] * 3 + [[114] * 8], 1e-5
    )
    assert (model.name, "other than detect" in model.described()["reason"]) == (None, True)


def test_timm_means_imagenet_by_a_thousand_classes(load):
    graph = "g (float[n, 3, 8, 8] x) => (float[n, {}] y) {{ y = MatMul(x, x) }}"
    whole = {"num_classes": 1000, "num_features": 512, "pretrained_cfg": TIMM}
    assert load(graph.format(1000), architecture=whole).classes.label(281) == "tabby, tabby cat"
    assert load(graph.format(512), architecture=whole).name == "image-embeddings"


@pytest.mark.parametrize(("operator", "activation"), [("Softmax", "none"), ("Gemm", "softmax")])
def test_a_graph_that_gives_scores_gets_no_second_softmax(load, operator, activation):
    graph = f"g (float[n, 3, 8, 8] x) => (float[n, 2] y) {{ z = {operator}(x) y = Identity(z) }}"
    assert load(graph, "{labels: [a, b], image: {scale: 1}}").classes.activation == activation


STATES = (
    "g (float[n, 3, 8, 8] x) => (float[n, 5, 4] last_hidden_state) { last_hidden_state = Neg(x) }"
)


def test_a_transformers_class_token_is_its_embedding(load):
    model = load(
        STATES, **processor("Bit", size=8, crop_size=8), architecture={"model_type": "dinov2"}
    )
    assert (model.name, model.settings["pooling"]) == ("image-embeddings", "first")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "nothing says its scale. Put these lines"),
        ({"graph": echo()}, "nothing says its scale and size"),
        (processor("EfficientNet", size=8), "'EfficientNetImageProcessorFast', whose steps"),
        (
            {"processor": {"image_processor_type": "ViTImageProcessor", "size": 8}},
            "lacks 'image_mean'",
        ),
        (processor("ViT", size="big"), "does not have the usual form"),
        (processor("ViT", size=8), "nothing says what it does"),
        ({"graph": STATES, **processor("ViT", size=8)}, "pooling: mean"),
        ({"architecture": {"num_classes": 1000, "pretrained_cfg": TIMM}}, "has 3 classes"),
    ],
)
def test_nothing_is_guessed(load, options, words):
    model = load(**options)
    assert model.name is None and words in model.described()["reason"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("task: image-classification", "nothing says its scale"),
        ("task: text-classification", "no input 'input_ids'"),
        ("image: {mean: 0.5}", "nothing says its scale"),
        ("image: {scale: 1, std: [0.2, 0.2, 0.2]}", "values from 0 to 1"),
        ("image: {scale: 1/255, mean: [124, 116, 104]}", "values from 0 to 255"),
        ("image: {scale: 255}", "write 1/255"),
        ("image: {scale: 1, resize: 6}", "less than the size"),
        ("image: {scale: 1, size: 9}", "image.size does not fit"),
        ("image: {scale: 1, mean: [1, 2]}", "2 numbers, for 3 channels"),
        ("image: {scale: 1, channels: grey}", "image.channels does not fit"),
        ("image: {scale: 1, max_side: 9}", "does not apply"),
        ("{labels: [a, b, c], image: {scale: 1, iou: 0.5}}", "does not apply"),
        ("{task: object-detection, image: {scale: 1}}", "how its boxes are written"),
        ("image: {scale: 1/0}", "expected a number"),
        ("image: {scale: 1, std: 0}", "other than 0"),
    ],
)
def test_a_config_that_cannot_be_met_fails_the_load(load, config, words):
    with pytest.raises((LoadFailed, ConfigError), match=words):
        load(config=config)


def test_a_size_must_fit_the_one_side_that_is_fixed(load):
    graph = echo("float[n, 1, 8, w]")
    assert tensor_of(load(graph, "image: {scale: 1, size: [8, 20]}")).shape == (1, 8, 20)
    with pytest.raises(LoadFailed, match="does not fit"):
        load(graph, "image: {scale: 1, size: 20}")


def test_a_model_that_only_looks_like_a_picture_model_can_be_silenced(load):
    graph = echo("float[n, 1, 80, frames]")
    assert "`task: none`" in load(graph).summary()
    assert load(graph, "task: none").summary() == ""


def test_lab_becomes_grey(load):
    model = load(echo("uint8[n, 1, 2, 2]"), "image: {scale: 1}")
    picture = model.open(encoded(Image.new("RGB", (2, 2), "grey").convert("LAB"), "TIFF"), "")
    np.testing.assert_allclose(model.tensor_of(picture)[0].astype(int), 128, atol=2)


def test_the_lines_that_are_shown_work(load):
    lines = re.findall(r"`(.*?)`", load().described()["reason"])
    assert (
        load(config="\n".join(lines).replace("labels.txt", "[a, b, c]")).name
        == "image-classification"
    )
    page = (ROOT / "docs/tasks.md").read_text()
    config = re.search(r"```yaml\n(task: .*?)```", page, re.S)[1].replace("labels.txt", "[a, b, c]")
    model = load(COLOURS.replace("8, 8", "224, 224"), config)
    assert tensor_of(model).shape == (3, 224, 224)
