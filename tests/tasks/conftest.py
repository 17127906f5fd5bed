"""One server, with a small stand-in for each kind of model."""

import numpy as np
import pytest
from onnx import numpy_helper

from support import zoo
from support.folders import NO_POLL, write
from support.pictures import COLOURS, COLOURS_CONFIG, echo, put_picture_model
from support.server import Server
from support.text_models import BARE_EXPORT, put_text_model, tokenizer

SUMS = """(float[n, 6] logits) {{
    states = Gather(table, input_ids)
    second = Cast<to = 1>(token_type_ids)
    axes = Constant<value = int64[1] {{1}}>()
    last = Constant<value = int64[1] {{2}}>()
    column = Unsqueeze(second, last)
    doubled = Mul(states, column)
    both = Add(states, doubled)
    logits = ReduceSum(both, axes)
}}"""
TAGS = ["O", "B-PER", "I-PER", "B-LOC"]
# Each token of the entity model, with its tag and that tag's logit.
TAGGED = {"Ann": (1, 3), "Lee": (2, 4), "##ds": (3, 5), "in": (0, 6), "Rome": (3, 2), ".": (0, 6)}


SCORES = COLOURS.replace("3] logits", "3] scores").replace("}", "scores = Softmax(logits) }")


def labelled(head, labels, **more):
    config = {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels)), **more}
    return BARE_EXPORT | {"config.json": config}


def put_entity_model(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *TAGGED]
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {w: at for at, w in enumerate(words)}}
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    files = labelled("TokenClassification", TAGS)
    files["tokenizer.json"] = tokenizer() | {"model": model, "decoder": decoder}
    logits = np.zeros((len(words), len(TAGS)), np.float32)
    for at, (tag, logit) in enumerate([(0, 6)] * 4 + list(TAGGED.values())):
        logits[at, tag] = logit
    values = ", ".join(map(str, logits.ravel()))
    body = """(float[n, {0}, 4] logits) {{
        tags = Constant<value = float[10, 4] {{VALUES}}>()
        logits = Gather(tags, input_ids)
    }}""".replace("VALUES", values)
    put_text_model(folder, body, files=files)


def fixed_outputs(declared, **outputs):
    """A graph that gives the same for any picture."""
    described = ", ".join(f"float{[1, *np.shape(it)]} {name}" for name, it in outputs.items())
    nodes = " ".join(f"{name} = Identity({name}_values)" for name in outputs)
    model = zoo.from_text(f"g ({declared}) => ({described}) {{ {nodes} }}")
    for name, values in outputs.items():
        model.graph.initializer.append(
            numpy_helper.from_array(np.float32([values]), f"{name}_values")
        )
    return model


def put_detectors(home):
    # Centre, size, and the scores of cat and dog. The second repeats the first.
    rows = [[32, 32, 20, 10, 0.9, 0], [33, 32, 20, 10, 0.8, 0], [33, 32, 20, 10, 0, 0.7]]
    rows += [[60, 20, 20, 20, 0.3, 0.1], [10, 30, 4, 4, 0.2, 0]]
    metadata = {"stride": 32, "names": {0: "cat", 1: "dog"}, "task": "detect", "imgsz": [64, 64]}
    pixels = "float[1, 3, 64, 64] images"
    put_picture_model(
        home / "yolo", fixed_outputs(pixels, output0=np.transpose(rows)), properties=metadata
    )
    older = [[*row[:4], 0.5, *np.multiply(row[4:], 2)] for row in rows]
    put_picture_model(
        home / "yolov5",
        fixed_outputs(pixels, output0=older),
        "{labels: labels.txt, image: {scale: 1/255, boxes: yolov5, iou: 0.7}}",
    )
    write(home / "yolov5/labels.txt", "cat\ndog\n\n")
    final = fixed_outputs(pixels, output0=[[22, 27, 42, 37, 0.9, 1], [0, 0, 0, 0, 0, 0]])
    put_picture_model(home / "final", final, properties=metadata | {"end2end": True})
    outputs = {
        "logits": [[0, 0, 5], [0, 4, 0], [1, 0, 0.9]],
        "pred_boxes": [[0.5] * 4, [0.25, 0.5, 0.75, 0.5], [0.5] * 4],
    }
    detr = fixed_outputs("float[1, 3, h, w] pixel_values, int64[1, h, w] pixel_mask", **outputs)
    for name, kind, labels in (("detr", "Detr", ["cat", "dog"]), ("rt-detr", "RTDetr", "abc")):
        processor = {"image_processor_type": f"{kind}ImageProcessor", "do_normalize": False}
        processor["size"] = {"shortest_edge": 16, "longest_edge": 24}
        files = {
            "preprocessor_config.json": processor,
            "config.json": {"id2label": dict(enumerate(labels))},
        }
        put_picture_model(home / name, detr, files=files)


def put_triton_model(folder):
    """Its config.pbtxt hides the output that a classifier would read."""
    processor = {"image_processor_type": "ViTImageProcessor", "size": 8, "do_normalize": False}
    files = {"preprocessor_config.json": processor}
    files["config.json"] = {"architectures": ["ViTForImageClassification"]}
    graph = SCORES.replace("3] scores", "3] scores, float[n, 3] logits")
    put_picture_model(folder / "1", graph, files=files)
    write(folder / "config.pbtxt", 'max_batch_size: 4 output [{name: "scores" dims: [3]}]')


@pytest.fixture(scope="package")
def tasks(tmp_path_factory):
    home = tmp_path_factory.mktemp("tasks")
    put_text_model(home / "sentiment", SUMS, files=labelled("SequenceClassification", "uvwxyz"))
    several = labelled(
        "SequenceClassification", "uvwxyz", problem_type="multi_label_classification"
    )
    put_text_model(home / "topics", SUMS, files=several)
    put_entity_model(home / "entities")
    put_picture_model(home / "colours", COLOURS, COLOURS_CONFIG)
    put_picture_model(home / "apart", COLOURS, COLOURS_CONFIG[:-1] + ", placement: process}")
    put_picture_model(home / "vectors", COLOURS, "{task: image-embeddings, image: {scale: 1}}")
    put_picture_model(home / "bare", COLOURS)
    put_picture_model(home / "pixels", echo("uint8[n, h, w, 3]"), "image: {fit: none}")
    put_picture_model(home / "thin", echo(), "image: {scale: 1, resize: 64, size: 8}")
    put_detectors(home)
    put_picture_model(home / "scores", SCORES, COLOURS_CONFIG)
    unbatched = "g (float[3, 8, 8] x) => (float[3, 64] y) { y = Flatten(x) }"
    put_picture_model(home / "patches", unbatched, "{task: image-embeddings, image: {scale: 1}}")
    put_triton_model(home / "listed")
    with Server(home, NO_POLL) as running:
        yield running
        assert running.errors() == "", "no request may make the server log anything"
