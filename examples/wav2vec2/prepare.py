"""Exports wav2vec2 into `models`, with its letters. It needs torch, transformers and onnx."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCTC, AutoTokenizer

NAME = "facebook/wav2vec2-base-960h"

models = Path(__file__).parent / "models"
torch.onnx.export(
    AutoModelForCTC.from_pretrained(NAME).eval(),
    (torch.zeros(1, 4000),),
    models / "wav2vec2.onnx",
    input_names=["input_values"],
    output_names=["logits"],
    dynamic_axes={"input_values": {1: "samples"}, "logits": {1: "frames"}},
    dynamo=False,
)
letters = AutoTokenizer.from_pretrained(NAME).get_vocab()
(models / "letters/vocab.json").write_text(json.dumps(letters))
