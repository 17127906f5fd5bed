"""Run by the reference environment: exports two models into a folder, with their own answers."""

import json
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SCORER = "cross-encoder/ms-marco-MiniLM-L6-v2"
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
SHARED_FILES = ["tokenizer.json", "tokenizer_config.json", "config.json"]


class Positional(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        return self.model(**dict(zip(INPUTS, tensors, strict=True)))[0]


def export(kind, repository, output, files, folder):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(hf_hub_download(repository, name), folder / name)
    ids = torch.tensor([[101, 2000, 102, 0], [101, 2001, 2002, 102]])
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    axes[output] = {0: "batch"} if output == "logits" else {0: "batch", 1: "length"}
    torch.onnx.export(
        Positional(kind.from_pretrained(repository, attn_implementation="eager")).eval(),
        (ids, (ids > 0).long(), ids * 0),
        folder / "model.onnx",
        input_names=INPUTS,
        output_names=[output],
        dynamic_axes=axes,
        dynamo=False,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    query, *texts = json.loads((folder / "texts.json").read_text())
    own_files = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
    export(AutoModel, EMBEDDER, "last_hidden_state", SHARED_FILES + own_files, folder / "embedder")
    export(AutoModelForSequenceClassification, SCORER, "logits", SHARED_FILES, folder / "scorer")
    answers = {
        "vectors": SentenceTransformer(EMBEDDER).encode(texts).tolist(),
        "scores": CrossEncoder(SCORER).predict([(query, text) for text in texts]).tolist(),
    }
    (folder / "answers.json").write_text(json.dumps(answers))
