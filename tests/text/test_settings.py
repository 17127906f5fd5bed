"""What the files beside a model and the two configs come to, without a server."""

import numpy as np
import pytest

from onnxserve.analysis.signature import read_signature
from onnxserve.codecs.members import Members, read_options
from onnxserve.config.model_config import ModelConfig, TextConfig
from onnxserve.config.task_files import COPIED_TASK_FOLDER
from onnxserve.core.errors import InvalidInput, LoadFailed
from onnxserve.schemas.model_file import read_outline
from onnxserve.tasks.loading import load_task
from onnxserve.tasks.text.prompts import PromptChoice, Prompts
from support import text_models as models
from support.reference import open_session
from support.text_models import BARE_EXPORT, ids_of, modules, put_text_model

ENCODER, TOKENIZER = "sentence_bert_config.json", "tokenizer_config.json"
PROMPTS = "config_sentence_transformers.json"
PROMPTED = {PROMPTS: {"prompts": {"q": "query "}, "default_prompt_name": "q"}}
TRUNCATING = read_options(Members({"truncate": True}))
UNNAMED = models.POOLED.replace("sentence_embedding", "small").replace("token_embeddings", "big")
POOLER = models.POOLED.replace("sentence_embedding", "pooler_output")
SCORES = models.SCORER.replace("logits", "scores")
CLASSES = """(float[n, 6] probabilities) {{
    states = Gather(table, input_ids)
    axes = Constant<value = int64[1] {{1}}>()
    probabilities = ReduceMin<keepdims = 0>(states, axes)
}}"""
CLASSIFIER = BARE_EXPORT | {"config.json": {"architectures": ["BertForSequenceClassification"]}}
NEW_TOKEN = {"added_tokens_decoder": {"9": {"content": "<new>", "special": True}}}


def modules_in(*folders):
    listed = zip(modules("Pooling"), folders, strict=True)
    return {"modules.json": [module | {"path": folder} for module, folder in listed]}


@pytest.fixture
def load(tmp_path):
    def load(files=None, own=None, server=None, dense=None, **options):
        folder = put_text_model(tmp_path / COPIED_TASK_FOLDER, files=files, **options)
        if dense:
            models.put_dense_layers(folder, dense)
        path = folder / "onnx/model.onnx"
        outputs = {each.name: (each.type, each.shape) for each in open_session(path).get_outputs()}
        signature = read_signature(read_outline(path), outputs)
        config = ModelConfig(text=TextConfig(**own or {}), default_text=TextConfig(**server or {}))
        return load_task(tmp_path / "model.onnx", signature, {}, config)

    return load


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"files": BARE_EXPORT, "body": POOLER}, "text: {pooling: mean,"),
        ({"files": BARE_EXPORT, "body": UNNAMED}, "text: {output: NAME}"),
        ({"files": BARE_EXPORT, "server": {"pooling": "none"}}, "text: {pooling: mean,"),
        ({"files": {"modules.json": None}}, "text: {normalize: true}"),
        ({"files": {"config.json": None}, "body": models.SCORER}, "text: {activation: sigmoid}"),
        ({"files": BARE_EXPORT, "body": SCORES}, "'scores' is not named 'logits'"),
        ({"files": CLASSIFIER, "body": CLASSES}, "text: {activation: softmax}"),
        ({"files": modules_in("", "2_Pooling")}, "does not use its 1_Pooling/config.json"),
        ({"files": modules_in("0_Transformer", "1_Pooling")}, f"copy {ENCODER}"),
        ({"files": {"modules.json": [{"type": "custom.Transformer"}]}}, "'custom.Transformer'"),
        ({"files": {"modules.json": modules("Dense")}, "server": {"pooling": "max"}}, "'Dense'"),
        ({"files": BARE_EXPORT | {"chat_template.jinja": "x"}}, 'text: {prefix: ""}'),
        ({"files": {TOKENIZER: {"chat_template": "x"}}, "body": models.SCORER}, "chat template"),
        ({"files": {ENCODER: {"modality_config": {"message": {}}}}}, "chat template"),
        ({"files": {ENCODER: {"processing_kwargs": {"text": {"padding": "max_length"}}}}}, "padd"),
        ({"files": {ENCODER: {"processing_kwargs": 1}}}, "usual form"),
        ({"files": {ENCODER: {"query_length": 4}}}, "query_length"),
        ({"files": {"config.json": {"model_type": "siglip_text_model"}}}, "SigLIP"),
        ({"more_inputs": ", int64[n, length] position_ids"}, "where its position_ids start"),
        ({"server": {"max_length": 2}}, "no room"),
        ({"dense": (models.TABLE, None, "GELU")}, "2_Dense asks for 'GELU'"),
        ({"dense": (np.ones((2, 5), np.float32), None, "Tanh")}, "takes 5 numbers, and gets 6"),
        ({"dense": (models.TABLE, models.TABLE[0], "Tanh")}, "model.safetensors cannot be read"),
        ({"dense": (models.TABLE * np.nan, None, "Tanh")}, "finite numbers"),
        ({"dense": (models.TABLE[0], None, "Tanh")}, "a matrix"),
        ({"more_inputs": ', float[n, 2, 9, 3] "past_key_values.0.key"'}, "no tokenizer gives"),
        ({"body": models.SCORER, "server": {"activation": "softmax"}}, "one score 1"),
        (
            {
                "files": {
                    "tokenizer.json": models.tokenizer() | {"post_processor": None},
                    TOKENIZER: {"add_eos_token": True},
                }
            },
            "add_eos_token",
        ),
    ],
)
def test_what_would_be_a_guess_leaves_text_off(load, options, words):
    assert words in load(**options).described()["reason"]


@pytest.mark.parametrize(
    ("options", "key", "value", "origin"),
    [
        ({"server": {"pooling": "max"}}, "pooling", "mean", "1_Pooling/config.json"),
        ({"server": {"pooling": "max"}, "files": BARE_EXPORT}, "pooling", "max", "--config"),
        ({"server": {"pooling": "max"}, "own": {"pooling": "last"}}, "pooling", "last", "config"),
        (
            {"server": {"pooling": "max"}, "files": BARE_EXPORT, "body": models.POOLED},
            *("pooling", "none", "the graph"),
        ),
        (
            {"server": {"output": "pooler_output"}, "body": POOLER},
            *("output", "token_embeddings", "the graph"),
        ),
        (
            {"server": {"output": "small"}, "files": BARE_EXPORT, "body": UNNAMED},
            *("output", "small", "--config"),
        ),
        ({"body": UNNAMED}, "output", "big", "the graph"),
        ({"body": CLASSES, "files": BARE_EXPORT}, "output", "probabilities", "the graph"),
        ({"body": SCORES, "own": {"activation": "none"}}, "activation", "none", "config"),
        ({"files": modules_in("", "1_Pooling")}, "pooling", "mean", "1_Pooling/config.json"),
        (
            {"files": modules_in("0_Transformer", "1_Pooling") | {ENCODER: {"max_seq_length": 7}}},
            *("max_length", 7, ENCODER),
        ),
        (
            {"server": {"output": "other", "pooling": "max"}, "body": models.SCORER},
            *("output", "logits", "the graph"),
        ),
        ({"server": {"max_length": 99}}, "max_length", 16, TOKENIZER),
        ({"server": {"max_length": 9}}, "max_length", 9, "--config"),
        ({"server": {"max_length": 9}, "own": {"max_length": 99}}, "max_length", 99, "config"),
        ({"server": {"truncate": True}}, "truncate", True, "--config"),
        ({"server": {"prompts": {"a": "a "}}}, "prompts", ["a"], "--config"),
        ({"server": {"prompts": {"a": "a "}}, "files": PROMPTED}, "prompts", ["q"], PROMPTS),
        ({"own": {"prompts": {"a": "a "}}, "files": PROMPTED}, "prompts", ["q", "a"], "config"),
        ({"own": {"prompts": {"q": "a "}}, "files": PROMPTED}, "prefix", "a ", PROMPTS),
        (
            {"files": {"sentence_roberta_config.json": {"max_seq_length": 7}}},
            *("max_length", 7, "sentence_roberta_config.json"),
        ),
        (
            {"files": BARE_EXPORT | {"chat_template.jinja": "x"}, "own": {"prefix": ""}}
            | {"server": {"pooling": "last"}},
            *("prefix", "", "config"),
        ),
    ],
)
def test_which_source_holds(load, options, key, value, origin):
    described = load(**options).described()
    assert (described[key], described["origins"][key]) == (value, origin)


@pytest.mark.parametrize(
    ("files", "text", "ids"),
    [
        ({TOKENIZER: {"do_lower_case": True}}, "A", ids_of("a")),
        (
            {TOKENIZER: {"do_lower_case": True, "tokenizer_class": "PreTrainedTokenizerFast"}},
            *("A", ids_of("[UNK]")),
        ),
        ({ENCODER: {"do_lower_case": True}}, "A [SEP]", ids_of("a [SEP]")),
        ({ENCODER: {"tokenizer_args": {"do_lower_case": True}}}, "A", ids_of("a")),
        ({TOKENIZER: {"split_special_tokens": True}}, "[SEP]", ids_of("[UNK] " * 3)),
        ({TOKENIZER: NEW_TOKEN}, "<new>", [2, 9, 3]),
        ({TOKENIZER: {"chat_template": "unused, as it has a modules.json"}}, "a", ids_of("a")),
        ({ENCODER: {"processing_kwargs": {"text": {"max_length": 3}}}}, "a b", ids_of("a")),
        ({ENCODER: {"processing_kwargs": {"common": {"add_special_tokens": False}}}}, "a", [4]),
    ],
)
def test_settings_beside_the_tokenizer_are_laid_over_it(load, files, text, ids):
    assert list(load(files).tokenize(text, TRUNCATING, "input").ids) == ids


def test_text_is_not_cut_at_a_length_that_nothing_states(load):
    with pytest.raises(InvalidInput, match=r"602 tokens.* set text\.max_length"):
        load({TOKENIZER: None}).tokenize("a " * 600, TRUNCATING, "input")


@pytest.mark.parametrize(("body", "mask"), [(models.POOLED, [0, 1, 1, 1]), (None, [1, 1, 1, 0])])
def test_a_graph_that_pools_is_padded_on_its_tokenizers_side(load, body, mask):
    model = load({TOKENIZER: {"padding_side": "left"}}, body=body or models.ENCODER, length=4)
    inputs = model.inputs_for([model.tokenize("a", TRUNCATING, "input")])
    assert inputs["attention_mask"].tolist() == [mask]


def test_only_a_models_own_text_section_can_fail_its_load(load):
    assert load(BARE_EXPORT, server={"truncate": True}).described()["task"] is None
    with pytest.raises(LoadFailed, match="pooling: mean"):
        load(BARE_EXPORT, own={"truncate": True})


def test_prompts_for_the_two_sides_of_a_search():
    document = PromptChoice("input_type", "document")
    assert Prompts({"query": "q: "}, "q: ", True).chosen(document) == ""
    assert Prompts({"document": "", "passage": "p: "}, "", True).chosen(document) == "p: "
    with pytest.raises(InvalidInput, match="no such prompt"):
        Prompts({"query": "", "document": ""}, "query: ", True).chosen(document)
    with pytest.raises(InvalidInput, match="out of its pooling"):
        Prompts({"document": "d: "}, "", False).chosen(document)
