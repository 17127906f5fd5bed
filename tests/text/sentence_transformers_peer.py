"""Run by the reference environment: exports models into a folder, with their own answers.

Arguments: the folder, and the name of one of `PARTS`.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, DynamicCache

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SCORER = "cross-encoder/ms-marco-MiniLM-L6-v2"
E5, E5_PROMPTS = "intfloat/e5-small-v2", {"query": "query: ", "passage": "passage: "}
BERT_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
ENCODER, TOKENIZER = "sentence_bert_config.json", "tokenizer_config.json"
PROMPTS, POOLING = "config_sentence_transformers.json", "1_Pooling/config.json"
RECIPE = ["modules.json", ENCODER, POOLING]
CASED = {"type": "BertNormalizer", "lowercase": False, "strip_accents": None}
CASED |= {"clean_text": True, "handle_chinese_chars": True}

# By name: the model to start from, and members to set in its files.
VARIANTS = {
    "first": (
        "embedder",
        {POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}},
    ),
    "lowered": ("embedder", {"tokenizer.json": {"normalizer": CASED}}),
    "cased": ("embedder", {TOKENIZER: {"do_lower_case": False, "tokenize_chinese_chars": False}}),
    "accented": ("embedder", {TOKENIZER: {"strip_accents": False, "split_special_tokens": True}}),
    "generic": (
        "embedder",
        {TOKENIZER: {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}},
    ),
    "templated": ("embedder", {TOKENIZER: {"chat_template": "Say {{ messages[0].content }}"}}),
    "short": (
        "embedder",
        {
            ENCODER: {"processing_kwargs": {"text": {"max_length": 9}}},
            TOKENIZER: {"truncation_side": "left"},
            PROMPTS: {"truncate_dim": 32},
        },
    ),
    "prompted": ("embedder", {PROMPTS: {"prompts": {"query": "query: "}}}),
    "spaced": ("roberta", {TOKENIZER: {"add_prefix_space": True}}),
    "roberta-lowered": ("roberta", {ENCODER: {"do_lower_case": True}}),
}

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 50257}
DECODERS = {"qwen3": _SMALL, "llama": _SMALL, "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4}}


class Positional(torch.nn.Module):
    def __init__(self, model, inputs):
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, *tensors):
        return self.model(**dict(zip(self.inputs, tensors, strict=True)))[0]


class WithPast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        output = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return output[0], *(each for layer in cache.layers for each in (layer.keys, layer.values))


def copy(repository, folder, patterns):
    shutil.copytree(snapshot_download(repository, allow_patterns=patterns), folder)


def export(kind, folder, inputs, output):
    ids = torch.tensor([[101, 2000, 102, 0], [101, 2001, 2002, 102]])
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    axes[output] = {0: "batch"} if output == "logits" else {0: "batch", 1: "length"}
    torch.onnx.export(
        Positional(kind.from_pretrained(folder, attn_implementation="eager"), inputs).eval(),
        (ids, (ids > 0).long(), ids * 0),
        folder / "model.onnx",
        input_names=inputs,
        output_names=[output],
        dynamic_axes=axes,
        dynamo=False,
    )


def put_small_roberta(folder, recipe_folder):
    """With random weights and the real tokenizer. Its export takes `position_ids`."""
    copy("FacebookAI/roberta-base", folder, ["config.json", "tokenizer*.json"])
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(folder, **sizes)).save_pretrained(folder)
    (folder / POOLING).parent.mkdir()
    for name in RECIPE:
        shutil.copyfile(recipe_folder / name, folder / name)
    export(AutoModel, folder, ["input_ids", "attention_mask", "position_ids"], "last_hidden_state")


def put_small_decoder(folder, model_type):
    """With random weights, GPT-2's tokenizer, and the inputs and outputs that optimum gives it."""
    copy("openai-community/gpt2", folder, ["tokenizer.json"])
    tokenizer = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<|endoftext|>"}
    (folder / TOKENIZER).write_text(json.dumps(tokenizer))
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, initializer_range=0.2, **DECODERS[model_type])
    AutoModel.from_config(config).save_pretrained(folder)
    modules = [Transformer(str(folder), max_seq_length=128), Pooling(32, "lasttoken"), Normalize()]
    prompts = {"query": "Instruct: Find passages that answer it\nQuery:", "document": ""}
    SentenceTransformer(modules=modules, prompts=prompts).save(str(folder), create_model_card=False)

    caches = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    pasts, presents = ([f"{it}.{each}" for each in caches] for it in ("past_key_values", "present"))
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids")}
    axes |= {"attention_mask": {0: "batch", 1: "total"}, "last_hidden_state": axes["input_ids"]}
    axes |= {
        name: {0: "batch", 2: "past" if name in pasts else "total"} for name in pasts + presents
    }
    ids, past_shape = torch.ones(2, 3).long(), (2, getattr(config, "num_key_value_heads", 4), 5, 8)
    torch.onnx.export(
        WithPast(AutoModel.from_pretrained(folder, attn_implementation="eager")).eval(),
        (ids, torch.ones(2, 8).long(), ids.cumsum(1), *(torch.rand(past_shape) for _ in pasts)),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *pasts],
        output_names=["last_hidden_state", *presents],
        dynamic_axes=axes,
        dynamo=False,
    )


def put_dense(folder):
    encoder, pooling, normalize = SentenceTransformer(EMBEDDER)
    torch.manual_seed(0)
    layers = [Dense(384, 96), Dense(96, 48, bias=False, activation_function=torch.nn.Identity())]
    model = SentenceTransformer(modules=[encoder, pooling, *layers, normalize])
    model.save(str(folder), create_model_card=False)
    export(AutoModel, folder, BERT_INPUTS, "last_hidden_state")


def search_vectors(name, model, texts):
    sides = {"query": model.encode_query, "document": model.encode_document}
    return [(name, {"input_type": side}, encode(texts).tolist()) for side, encode in sides.items()]


def other_kinds(folder, query, texts):
    copy(E5, folder / "e5", ["*.json", "model.safetensors"])
    export(AutoModel, folder / "e5", BERT_INPUTS, "last_hidden_state")
    (folder / "e5/config.yaml").write_text(json.dumps({"text": {"prompts": E5_PROMPTS}}))
    e5 = SentenceTransformer(E5, prompts=E5_PROMPTS)
    vectors = [
        ("e5", {"input_type": side}, e5.encode(texts, prompt=prompt).tolist())
        for side, prompt in E5_PROMPTS.items()
    ]
    put_dense(folder / "dense")
    for name in DECODERS:
        put_small_decoder(folder / name, name)
    similarities = {}
    for name in ("dense", *DECODERS):
        model = SentenceTransformer(str(folder / name))
        vectors += [(name, {}, model.encode(texts).tolist()), *search_vectors(name, model, texts)]
        similarities[name] = model.similarity(model.encode(query), model.encode(texts))[0].tolist()
    return {"vectors": vectors, "similarities": similarities}


def encoders(folder, query, texts):
    copy(EMBEDDER, folder / "embedder", ["*.json", "model.safetensors"])
    export(AutoModel, folder / "embedder", BERT_INPUTS, "last_hidden_state")
    copy(SCORER, folder / "scorer", ["*.json", "model.safetensors"])
    export(AutoModelForSequenceClassification, folder / "scorer", BERT_INPUTS, "logits")
    put_small_roberta(folder / "roberta", folder / "embedder")
    for name, (base, changes) in VARIANTS.items():
        shutil.copytree(folder / base, folder / name)
        for file, members in changes.items():
            path = folder / name / file
            path.write_text(json.dumps(json.loads(path.read_text()) | members))

    vectors = [("hub", {}, SentenceTransformer(EMBEDDER).encode(texts).tolist())]
    for name in ("embedder", "roberta", *VARIANTS):
        vectors.append((name, {}, SentenceTransformer(str(folder / name)).encode(texts).tolist()))
    vectors += search_vectors("prompted", SentenceTransformer(str(folder / "prompted")), texts)
    scores = CrossEncoder(SCORER).predict([(query, text) for text in texts]).tolist()
    return {"vectors": vectors, "scores": scores}


PARTS = {"encoders": encoders, "other_kinds": other_kinds}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    query, *texts = json.loads((folder / "texts.json").read_text())
    (folder / "answers.json").write_text(json.dumps(PARTS[sys.argv[2]](folder, query, texts)))
