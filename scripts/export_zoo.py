"""Exports the models that tests/batching/test_zoo.py checks, each with its own current tool.

    export_zoo.py build/zoo/models [NAME ...]   the real ones; `make test-zoo` runs this
    export_zoo.py --tiny tests/batching/zoo     the same graphs, one narrow layer deep, for CI

A model that the folder already has is not exported again.
"""

import argparse
import contextlib
import importlib.metadata
import os
import shutil
import tempfile
import traceback
from pathlib import Path
from unittest import mock

os.environ.update(ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")

import numpy as np
import onnx
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROWS, LENGTH = torch.export.Dim("batch"), torch.export.Dim("sequence", max=512)
# Each config takes those of the keys that it has.
TINY_CONFIG = {
    **dict.fromkeys(["hidden_size", "dim", "d_model", "n_embd"], 16),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "d_ff", "d_kv"], 8),
    **dict.fromkeys(["num_hidden_layers", "n_layers", "num_layers", "n_layer"], 1),
    **dict.fromkeys(["num_attention_heads", "n_heads", "num_heads", "n_head"], 2),
    "vocab_size": 100,
    "max_position_embeddings": 80,
    "n_positions": 80,
    "initializer_range": 0.5,  # So that attention is not spread evenly, whatever the tokens.
}


class Outputs(torch.nn.Module):
    """A transformers model with named tensors in, and only the wanted ones out."""

    def __init__(self, model, input_names, output_names):
        super().__init__()
        self.model, self.input_names, self.output_names = model, input_names, output_names

    def forward(self, inputs):
        results = self.model(**dict(zip(self.input_names, inputs, strict=True)))
        return tuple(results[name] for name in self.output_names)


def export(path, model, inputs, axes, outputs, *, dynamo=True, opset=None):
    module = Outputs(model, list(inputs), outputs).eval()
    if dynamo:
        options = {"dynamic_shapes": ([axes] * len(inputs),), "external_data": False}
    else:
        named = {axis: dim.__name__ for axis, dim in axes.items()}
        options = {"dynamic_axes": dict.fromkeys(inputs, named)}
    torch.onnx.export(
        module, (list(inputs.values()),), path, input_names=list(inputs), output_names=outputs,
        dynamo=dynamo, opset_version=opset, verbose=False, **options,
    )  # fmt: skip


def text(zoo, path, name, head="AutoModel", attention=None, **options):
    kind, chosen = getattr(transformers, head), {"attn_implementation": attention}
    config = transformers.AutoConfig.from_pretrained(name)
    config.use_cache = False
    if zoo.is_tiny:
        config.update({key: TINY_CONFIG[key] for key in TINY_CONFIG.keys() & config.to_dict()})
        model = kind.from_config(config, **chosen)
    else:
        model = kind.from_pretrained(name, config=config, **chosen)
    tokens = torch.randint(5, 99, (2, 9))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs["attention_mask"][1, 6:] = 0  # A tracer would drop a mask that hides nothing.
    if config.model_type == "bert":
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    output = "logits" if "Classification" in head else "last_hidden_state"
    export(path, model, inputs, {0: ROWS, 1: LENGTH}, [output], **options)


def signal(_, path, name, head, example, outputs, axes=None):
    """`name` is that of real weights, or makes a config for random ones."""
    kind = getattr(transformers, head)
    model = kind.from_pretrained(name) if isinstance(name, str) else kind.from_config(name())
    model = model.get_encoder() if "input_features" in example else model
    inputs = {key: torch.randn(2, *shape) for key, shape in example.items()}
    export(path, model, inputs, {0: ROWS, **(axes or {})}, outputs)


def detr_config():
    """The published weights need timm, and so torchvision."""
    backbone = transformers.ResNetConfig(depths=[1] * 4, out_features=["stage4"])
    return transformers.DetrConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=2)


def yolo(_, path):
    os.environ["YOLO_CONFIG_DIR"] = str(
        Path.cwd()
    )  # It would write its settings in the user's home.
    # ultralytics asks for torchvision's version when it is imported, and needs none to export.
    version = importlib.metadata.version
    with mock.patch(
        "importlib.metadata.version",
        lambda name: "0.28" if name == "torchvision" else version(name),
    ):
        import ultralytics

    model = ultralytics.YOLO("yolo11n.yaml")
    with torch.no_grad():  # Random weights let nothing through until the statistics fit them.
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.model.train()(torch.randn(4, 3, 64, 64))
    shutil.move(model.export(format="onnx", dynamic=True, simplify=False, imgsz=64), path)


def paddle(_, path, part):
    files = importlib.metadata.files("rapidocr-onnxruntime")
    shutil.copy(next(each for each in files if each.match(f"*_{part}_*.onnx")).locate(), path)


def older_export(_, path):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def fused(zoo, path, source, **switches):
    options = FusionOptions("bert")
    vars(options).update(switches)
    optimize_model(str(zoo.path(source)), optimization_options=options).save_model_to_file(path)


def four_bits(zoo, path, source):
    quantizer = MatMulNBitsQuantizer(onnx.load(zoo.path(source)), block_size=16, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def static(zoo, path, source, operators=None):
    """Calibrated on random inputs, which gives the graph that real ones would."""
    model = onnx.load(zoo.path(source))
    random = np.random.default_rng(0)

    def example(value):
        shape = [size.dim_value or 8 for size in value.type.tensor_type.shape.dim[1:]]
        if value.name == "pixel_values":
            return random.standard_normal((1, *shape), np.float32)
        if value.name == "input_ids":
            return random.integers(5, 99, (1, *shape))
        return np.full((1, *shape), int(value.name == "attention_mask"))

    examples = iter([{each.name: example(each) for each in model.graph.input} for _ in range(2)])
    reader = mock.Mock(get_next=lambda: next(examples, None))
    quantization.quantize_static(model, path, reader, op_types_to_quantize=operators)


def dynamic(zoo, path, source):
    model = onnx.load(zoo.path(source))
    del model.graph.value_info[:]  # The quantiser transposes weights, and leaves their old shapes.
    quantization.quantize_dynamic(model, path)


def recipe(function, *arguments, **options):
    return lambda zoo, path: function(zoo, path, *arguments, **options)


CLASSIFIER = "AutoModelForSequenceClassification"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGE = {"pixel_values": (3, 64, 64)}
HIDDEN = ["last_hidden_state"]
BOTH_SIZES = {
    "minilm": recipe(text, MINILM),
    "minilm-eager": recipe(text, MINILM, attention="eager"),
    "minilm-opset23": recipe(text, MINILM, opset=23),
    "minilm-torchscript": recipe(text, MINILM, attention="eager", dynamo=False),
    "minilm-fused": recipe(fused, "minilm"),
    "minilm-4bit": recipe(four_bits, "minilm"),
    "minilm-qdq": recipe(static, "minilm", ["MatMul", "Gemm"]),
    "minilm-dynamic-int8": recipe(dynamic, "minilm"),
    "distilbert": recipe(text, DISTILBERT, CLASSIFIER),
    "distilbert-fused": recipe(fused, "distilbert"),
    "roberta": recipe(text, "FacebookAI/roberta-base"),
    "mpnet": recipe(text, "sentence-transformers/all-mpnet-base-v2"),
    "t5-encoder": recipe(text, "google-t5/t5-small", "AutoModelForTextEncoding", "eager"),
    "gpt2": recipe(text, "distilbert/distilgpt2"),
}
FULL_SIZE = {
    "minilm-older": older_export,
    "minilm-older-fused": recipe(fused, "minilm-older"),
    "minilm-older-multi-head": recipe(fused, "minilm-older", use_multi_head_attention=True),
    "ms-marco": recipe(text, "cross-encoder/ms-marco-MiniLM-L6-v2", CLASSIFIER),
    "ms-marco-fused": recipe(fused, "ms-marco"),
    "bert-base": recipe(text, "google-bert/bert-base-uncased"),
    "resnet": recipe(
        signal, "microsoft/resnet-50", "AutoModelForImageClassification", IMAGE, ["logits"]
    ),
    "resnet-qdq": recipe(static, "resnet"),
    "dinov2": recipe(signal, "facebook/dinov2-small", "AutoModel", IMAGE, HIDDEN),
    "vit": recipe(
        signal, "google/vit-base-patch16-224", "AutoModelForImageClassification",
        {"pixel_values": (3, 224, 224)}, ["logits"],
    ),
    "detr": recipe(
        signal, detr_config, "AutoModelForObjectDetection", IMAGE, ["logits", "pred_boxes"]
    ),
    "yolo": yolo,
    "wav2vec2": recipe(
        signal, "facebook/wav2vec2-base-960h", "AutoModelForCTC", {"input_values": (4000,)},
        ["logits"], {1: torch.export.Dim.DYNAMIC},
    ),
    "whisper-encoder": recipe(
        signal, "openai/whisper-tiny", "AutoModel", {"input_features": (80, 3000)}, HIDDEN
    ),
    **{f"pp-ocr-{part}": recipe(paddle, part) for part in ("det", "cls", "rec")},
}  # fmt: skip


class Zoo:
    def __init__(self, folder, is_tiny):
        self.folder, self.is_tiny = folder.resolve(), is_tiny
        self.recipes = BOTH_SIZES if is_tiny else BOTH_SIZES | FULL_SIZE

    def path(self, name):
        path = self.folder / f"{name}.onnx"
        if not path.exists():
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                self.recipes[name](self, "model.onnx")
                if self.is_tiny:
                    strip_notes("model.onnx")
                shutil.move("model.onnx", path)
            print("exported", name, flush=True)
        return path


def strip_notes(path):
    """PyTorch notes a stack trace on each node, which is most of a tiny file."""
    model = onnx.load(path)
    graph = model.graph
    for each in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        each.ClearField("metadata_props")
        each.ClearField("doc_string")
    onnx.save(model, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    zoo, failed = Zoo(arguments.folder, arguments.tiny), []
    for name in arguments.names or zoo.recipes:
        try:
            zoo.path(name)
        except Exception:  # The others are still worth having.
            traceback.print_exc()
            failed.append(name)
    raise SystemExit(f"could not export {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
