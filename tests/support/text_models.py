"""Small text models whose right answers are easy to work out."""

import json

import numpy as np
from onnx import numpy_helper
from safetensors.numpy import save_file

from support import zoo
from support.folders import write

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "d", "query"]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 6), np.float32)

_INPUTS = "int64[n, {0}] input_ids, int64[n, {0}] attention_mask, int64[n, {0}] token_type_ids"
ENCODER = "(float[n, {0}, 6] last_hidden_state) {{ last_hidden_state = Gather(table, input_ids) }}"
POOLED = """(float[n, {0}, 6] token_embeddings, float[n, 6] sentence_embedding) {{
    token_embeddings = Gather(table, input_ids)
    axes = Constant<value = int64[1] {{1}}>()
    sentence_embedding = ReduceMin<keepdims = 0>(token_embeddings, axes)
}}"""
QUANTISED = """(float[n, {0}, 6] last_hidden_state) {{
    exact = Gather(table, input_ids)
    codes, scale, zero = DynamicQuantizeLinear(exact)
    last_hidden_state = DequantizeLinear(codes, scale, zero)
}}"""
# The sum of the second text's ids.
SCORER = """(float[n, 1] logits) {{
    second = Mul(input_ids, token_type_ids)
    axes = Constant<value = int64[1] {{1}}>()
    total = ReduceSum(second, axes)
    logits = Cast<to = 1>(total)
}}"""
# Each token's row of the table, moved on by the length of the past, which must be none.
DECODER = """(float[n, {0}, 6] last_hidden_state) {{
    past = Shape<start = 2, end = 3>("past_key_values.0.key")
    moved = Add(input_ids, past)
    tokens = Gather(table, moved)
    places = Gather(table, position_ids)
    last_hidden_state = Add(tokens, places)
}}"""
DECODER_INPUTS = (
    ', int64[n, length] position_ids, float[n, 2, before, 3] "past_key_values.0.key"'
    ', float16[n, 2, before, 3] "past_key_values.0.value", bool[1] use_cache_branch'
)


def modules(*kinds):
    return [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", *kinds)]


SENTENCE_FILES = {
    "modules.json": modules("Pooling", "Normalize"),
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
}
BARE_EXPORT = dict.fromkeys(SENTENCE_FILES)  # As `files`, it leaves those out.


def tokenizer():
    def special(word, type_id):
        return {"SpecialToken": {"id": word, "type_id": type_id}}

    single = [special("[CLS]", 0), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]", 0)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        # As in real files, and both must be ignored.
        "truncation": {
            "max_length": 4,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        },
        "padding": {
            "strategy": {"Fixed": 12},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "added_tokens": [
            {"id": at, "content": word, "special": True, **flags}
            for at, word in enumerate(WORDS[:4])
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("[SEP]", 1)],
            "special_tokens": {
                word: {"id": word, "ids": [WORDS.index(word)], "tokens": [word]}
                for word in WORDS[2:4]
            },
        },
        "model": {
            "type": "WordLevel",
            "vocab": {w: i for i, w in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }


def put_text_model(folder, body=ENCODER, length="length", files=None, more_inputs=""):
    """In Hugging Face's layout. `files` are more JSON or YAML files, by name, or None."""
    model = zoo.from_text(f"g ({_INPUTS}{more_inputs}) => {body}".format(length))
    model.graph.initializer.append(numpy_helper.from_array(TABLE, "table"))
    own = {"tokenizer.json": tokenizer(), "tokenizer_config.json": {"model_max_length": 16}}
    own |= {"config.json": {}} | ({} if body == SCORER else SENTENCE_FILES)
    for name, content in (own | (files or {})).items():
        if content is not None:
            write(folder / name, "\ufeff" + json.dumps(content))
    zoo.save(model, folder / "onnx/model.onnx")
    return folder


def put_dense_layers(folder, *layers):
    """Into a text model's folder. Each is a weight, a bias or None, and an activation's class."""
    listed = modules("Pooling", *["Dense"] * len(layers), "Normalize")
    for place, (weight, bias, activation) in enumerate(layers, 2):
        listed[place]["path"] = name = f"{place}_Dense"
        config = {"activation_function": f"torch.nn.modules.activation.{activation}"}
        write(folder / name / "config.json", json.dumps(config))
        tensors = {"linear.weight": weight} | ({} if bias is None else {"linear.bias": bias})
        save_file(tensors, folder / name / "model.safetensors")
    write(folder / "modules.json", json.dumps(listed))


def mean_of(text):
    """The vector that `put_text_model`'s own model gives."""
    return unit(TABLE[ids_of(text)].mean(axis=0))


def ids_of(text):
    return [2, *map(WORDS.index, text.split()), 3]


def unit(vector):
    return vector / np.linalg.norm(vector)
