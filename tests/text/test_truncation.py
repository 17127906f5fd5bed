"""Texts are cut where tokenizers' own truncation cuts them."""

import itertools
import json

import pytest
from tokenizers import Tokenizer

from onnxserve.tasks.files import Unsuitable
from onnxserve.tasks.text.files import TextFiles
from onnxserve.tasks.text.tokenizer import ModelTokenizer
from onnxserve.tasks.text.truncation import Cut
from support import text_models
from support.folders import write

BERT = text_models.tokenizer() | {"padding": None}
CLS, A, SEP, B, LAST_SEP = BERT["post_processor"]["pair"]
ROBERTA = {"type": "RobertaProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]}
PROCESSORS = {
    "bert": BERT["post_processor"],
    "roberta": ROBERTA | {"trim_offsets": False, "add_prefix_space": False},
    "xlnet": BERT["post_processor"] | {"single": [A, SEP, CLS], "pair": [A, SEP, B, LAST_SEP, CLS]},
    "none": None,
}
TEXTS = [" ".join("abcdbadcca"[:length]) for length in range(10)]


def ours(folder, document, takes_pairs=False, config=None):
    write(folder / "tokenizer.json", json.dumps(document))
    write(folder / "tokenizer_config.json", json.dumps(config or {}))
    return ModelTokenizer(TextFiles(folder), takes_pairs)


def theirs(document, cut):
    truncation = BERT["truncation"] | {"max_length": cut.max_length, "direction": cut.side.title()}
    return Tokenizer.from_str(json.dumps(document | {"truncation": truncation}))


@pytest.mark.parametrize("takes_pairs", [False, True])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_same_tokens_are_kept(tmp_path, processor, takes_pairs):
    document = BERT | {"post_processor": PROCESSORS[processor]}
    tokenizer = ours(tmp_path, document, takes_pairs)
    given = list(itertools.product(TEXTS, TEXTS)) if takes_pairs else TEXTS
    for room, side in itertools.product(range(1, 9), ("left", "right")):
        cut = Cut(tokenizer.special_count + room, side)
        for each, expected in zip(given, theirs(document, cut).encode_batch(given), strict=True):
            found = tokenizer.encode(each, cut, "")[:2]
            assert found == (expected.ids, expected.type_ids), (each, cut)


@pytest.mark.parametrize(("splits", "ids"), [(False, [2, 3, 3]), (True, [2, 1, 1, 1, 3])])
def test_a_special_token_in_a_text_is_split_if_the_config_says_so(tmp_path, splits, ids):
    tokenizer = ours(tmp_path, BERT, config={"split_special_tokens": splits})
    assert tokenizer.encode("[SEP]", None, "").ids == ids


def test_a_damaged_file_turns_text_off(tmp_path):
    with pytest.raises(Unsuitable, match=r"tokenizer\.json cannot be read"):
        ours(tmp_path, BERT | {"model": {"type": "Unheard"}})
