"""Run by the reference environment: exports real models, each with its library's own answers.

    transformers_peer.py FOLDER [NAME ...]

A model that the folder already has is left as it is.
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")

import numpy as np
import sklearn.datasets
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from transformers import pipeline

ROWS, LENGTH = torch.export.Dim("batch"), torch.export.Dim("length", max=512)
SENTENCES = [
    *("A dull film.", "I loved every minute of it!", "?", "Ça coûte 3,50 €, 😀 naïve façade"),
    "My name is Wolfgang Kretschmann and I work for Nestlé S.A. in Zürich, Switzerland.",
    "😀 Angela Merkel met 東京's mayor at the U.N., Hugging Face said. [SEP] McDonald's Pizza Hut",
]
LONG_TEXT = " ".join(SENTENCES[4:] * 14)
STRATEGIES = ("none", "simple", "first", "average", "max")
PROCESSORS = (
    *("ViT", "DeiT", "Beit", "Bit", "CLIP", "Siglip", "ConvNext", "MobileNetV1", "MobileNetV2"),
    *("MobileViT", "Levit", "Pvt", "Segformer", "Detr", "ConditionalDetr", "DeformableDetr"),
    *("RTDetr", "Yolos"),
)


class Named(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, tensors):
        results = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(results[name] for name in self.outputs)


def export(folder, model, inputs, outputs, **options):
    module, tensors = Named(model, list(inputs), outputs).eval(), list(inputs.values())
    names = {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(module, (tensors,), folder / "model.onnx", verbose=False, **names, **options)


def exported_pipeline(folder, task, name):
    """With the files that `save_pretrained` leaves."""
    pipe = pipeline(task, name)
    pipe.model.config.save_pretrained(folder)
    (pipe.tokenizer or pipe.image_processor).save_pretrained(folder)
    return pipe


def text_pipeline(folder, task, name):
    pipe = exported_pipeline(folder, task, name)
    tokens = dict(pipe.tokenizer(SENTENCES[:2], padding=True, return_tensors="pt"))
    if pipe.model.config.model_type != "bert":
        tokens.pop("token_type_ids", None)
    shapes = ([{0: ROWS, 1: LENGTH}] * len(tokens),)
    export(folder, pipe.model, tokens, ["logits"], dynamic_shapes=shapes)
    return pipe


def sentiment(folder, _):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipe = text_pipeline(folder, "text-classification", name)
    given = [*SENTENCES, {"text": SENTENCES[0], "text_pair": SENTENCES[1]}]
    return [[{"inputs": each}, [pipe(each, top_k=None)]] for each in given]


def entities(folder, _):
    pipe = text_pipeline(folder, "token-classification", "dslim/bert-base-NER")
    cases = [(text, {"aggregation_strategy": each}) for each in STRATEGIES for text in SENTENCES]
    cases += [(SENTENCES[5], {"aggregation_strategy": "simple", "ignore_labels": ["PER"]})]
    cases += [(LONG_TEXT, {"aggregation_strategy": "first", "stride": 20})]
    return [[{"inputs": text, "parameters": own}, pipe(text, **own)] for text, own in cases]


def classifier(folder, pictures, name):
    pipe = exported_pipeline(folder, "image-classification", name)
    # As published, in the older form, which is what an export on the hub has.
    shutil.copyfile(hf_hub_download(name, file := "preprocessor_config.json"), folder / file)
    pixels = {"pixel_values": torch.randn(2, 3, 224, 224)}
    export(folder, pipe.model, pixels, ["logits"], dynamic_shapes=([{0: ROWS}],))
    return with_both_backends(pipe, name, pictures)


def with_both_backends(pipe, name, pictures, **options):
    """transformers resizes with torchvision where that is installed, and otherwise with Pillow."""
    by_torchvision = [pipe(str(each), **options) for each in pictures]
    pipe.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    by_pillow = [pipe(str(each), **options) for each in pictures]
    return list(zip([each.name for each in pictures], by_torchvision, by_pillow, strict=True))


def timm_classifier(folder, pictures):
    name = "timm/resnet18.a1_in1k"
    shutil.copyfile(hf_hub_download(name, "config.json"), folder / "config.json")
    model, example = timm.create_model(f"hf-hub:{name}", True).eval(), torch.randn(2, 3, 224, 224)
    torch.onnx.export(model, (example,), folder / "model.onnx", dynamic_shapes=({0: ROWS},))
    pipe = pipeline("image-classification", name)
    return [[each.name, pipe(str(each))] for each in pictures]


def detr(folder, pictures):
    pipe = exported_pipeline(folder, "object-detection", name := "facebook/detr-resnet-50")
    inputs = {"pixel_values": torch.randn(2, 3, 96, 128)}
    inputs["pixel_mask"] = torch.ones(2, 96, 128, dtype=torch.int64)
    axes = {"pixel_values": {0: "n", 2: "h", 3: "w"}, "pixel_mask": {0: "n", 1: "h", 2: "w"}}
    export(folder, pipe.model, inputs, ["logits", "pred_boxes"], dynamo=False, dynamic_axes=axes)
    return with_both_backends(pipe, name, pictures[:2])


def dinov2(folder, pictures):
    pipe = exported_pipeline(folder, "image-feature-extraction", name := "facebook/dinov2-small")
    pixels = {"pixel_values": torch.randn(2, 3, 224, 224)}
    export(folder, pipe.model, pixels, ["last_hidden_state"], dynamic_shapes=([{0: ROWS}],))
    both = with_both_backends(pipe, name, pictures[:3], pool=True)
    return [[file, *(batch[0] for batch in answers)] for file, *answers in both]


def yolo(folder, pictures, dynamic):
    """Its published weights are on no hub that is used here, so these are random."""
    import ultralytics

    model = ultralytics.YOLO("yolo11n.yaml")
    seen = [np.float32(Image.open(each).convert("RGB").resize((320, 320))) for each in pictures[:4]]
    with torch.no_grad():  # Random weights let nothing through until the statistics fit them.
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.model.train()(torch.tensor(np.stack(seen)).permute(0, 3, 1, 2) / 255)
    exported = model.export(format="onnx", imgsz=320, dynamic=dynamic, simplify=False)
    predictor, answers = ultralytics.YOLO(shutil.move(exported, folder / "model.onnx")), []
    for each in pictures[:4]:
        (found,) = predictor(each, conf=0.0005, imgsz=320, verbose=False)
        rows = found.boxes.data.tolist()
        boxes = [dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, row))) for row in rows]  # noqa: B905
        labelled = zip([found.names[row[5]] for row in rows], rows, boxes, strict=True)
        answers.append([each.name, [{"label": a, "score": b[4], "box": c} for a, b, c in labelled]])
    return answers


def processors(folder, pictures):
    """No model: each family's default settings, and the tensors that they give."""
    for family in PROCESSORS:
        processor = getattr(transformers, f"{family}ImageProcessorPil")()
        processor.save_pretrained(folder / family)
        opened = {each.name: ImageOps.exif_transpose(Image.open(each)) for each in pictures[:2]}
        tensors = {name: processor(each)["pixel_values"][0] for name, each in opened.items()}
        np.savez(folder / family / "tensors.npz", **tensors)
    return PROCESSORS


def put_pictures(folder):
    """Photographs that scikit-learn and Ultralytics ship, and other forms of them."""
    import ultralytics

    folder.mkdir(exist_ok=True)
    samples = Path(sklearn.datasets.__file__).with_name("images")
    photos = [*sorted(ultralytics.ASSETS.glob("*.jpg")), *sorted(samples.glob("*.jpg"))]
    paths = [Path(shutil.copy(each, folder)) for each in photos]
    flower, turned = Image.open(paths[3]), Image.Exif()
    turned[0x0112] = 6
    for name, picture, options in (
        ("turned.jpg", flower.rotate(90, expand=True), {"exif": turned}),
        ("cmyk.jpg", flower.convert("CMYK"), {}),
        ("grey.png", flower.convert("L"), {}),
        ("palette.gif", flower.convert("P"), {}),
        ("small.webp", flower.resize((101, 67)), {}),
    ):
        picture.save(folder / name, **options)
        paths.append(folder / name)
    return paths


RECIPES = {
    "sentiment": sentiment,
    "entities": entities,
    "resnet18": timm_classifier,
    "resnet50": lambda *both: classifier(*both, "microsoft/resnet-50"),
    "vit": lambda *both: classifier(*both, "google/vit-base-patch16-224"),
    "detr": detr,
    "dinov2": dinov2,
    "yolo": lambda *both: yolo(*both, dynamic=False),
    "yolo-dynamic": lambda *both: yolo(*both, dynamic=True),
    "processors": processors,
}

if __name__ == "__main__":
    home = Path(sys.argv[1]).resolve()
    home.mkdir(parents=True, exist_ok=True)
    os.chdir(home)
    os.environ["YOLO_CONFIG_DIR"] = str(home)  # It would write its settings in the user's home.
    all_pictures = put_pictures(home / "pictures")
    for model_name in sys.argv[2:] or RECIPES:
        if not (answers_file := home / model_name / "answers.json").exists():
            answers_file.parent.mkdir(exist_ok=True)
            torch.manual_seed(0)
            results = RECIPES[model_name](answers_file.parent, all_pictures)
            answers_file.write_text(json.dumps(results, default=lambda number: number.item()))
