"""Which of a graph's inputs and outputs carry text."""

from onnxserve.config.model_config import TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION, TextConfig
from onnxserve.config.task_files import MODULES_FILE, POOLING_FILE
from onnxserve.core.errors import quoted_list
from onnxserve.core.signature import Signature
from onnxserve.core.value_types import TensorType
from onnxserve.tasks.files import Found, Unsuitable
from onnxserve.tasks.outputs import float_shape
from onnxserve.tasks.text.files import TextFiles, Unsaid

IDS, MASK, TYPE_IDS, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"

_ANSWER_NAMES = ("logits", "sentence_embedding", "text_embeds")
_STATE_NAMES = ("last_hidden_state", "token_embeddings")
# BERT's head for next-sentence prediction, which every export has and few models trained.
_POOLER = "pooler_output"
_CACHE_SWITCH = "use_cache_branch"


def check_inputs(signature: Signature) -> int | None:
    """Gives the length that they are fixed to, if they are."""
    known = (IDS, MASK, TYPE_IDS, POSITIONS)
    if IDS not in signature.inputs:
        raise Unsuitable(f"it has no input '{IDS}'; its inputs are {quoted_list(signature.inputs)}")
    given = {*known, *empty_caches(signature)}
    if others := [spec.name for spec in signature.required_inputs if spec.name not in given]:
        raise Unsuitable(f"it also needs {quoted_list(others)}, which no tokenizer gives")
    for spec in signature.inputs.values():
        if spec.name in known and not (
            isinstance(spec.type, TensorType) and spec.type.shape and len(spec.type.shape) == 2
        ):
            raise Unsuitable(f"its {spec.label} is {spec.type}, and not [batch, length]")
    declared = signature.inputs[IDS].type
    assert isinstance(declared, TensorType) and declared.shape
    if not isinstance(length := declared.shape[1], int):
        return None
    if MASK not in signature.inputs:
        raise Unsuitable(f"it takes exactly {length} tokens, and has no '{MASK}' to pad under")
    return length


def empty_caches(signature: Signature) -> dict[str, TensorType]:
    """A decoder's inputs for the tokens before these, each with its shape when there are none."""
    caches = {}
    for spec in signature.required_inputs:
        declared = spec.type
        if not isinstance(declared, TensorType) or declared.shape is None:
            continue
        if spec.name == _CACHE_SWITCH:
            caches[spec.name] = declared
        elif spec.name.startswith("past_key_values") and len(declared.shape) == 4:
            _, heads, length, width = declared.shape
            if isinstance(heads, int) and isinstance(width, int) and not isinstance(length, int):
                caches[spec.name] = TensorType(declared.element, (None, heads, 0, width))
    return caches


def classifier_task(
    signature: Signature, files: TextFiles, own: TextConfig, server: TextConfig
) -> str | None:
    """If it is a classifier, and no config has made something else of its outputs."""
    usable = [name for name in signature.outputs if float_shape(signature, name)]
    output = own.output or ("logits" if "logits" in usable or len(usable) != 1 else usable[0])
    is_taken = own.output or server.output == output or files.has(MODULES_FILE)
    if output not in usable or own.pooling:
        return None
    if output != "logits" and (is_taken or output in (*_ANSWER_NAMES, *_STATE_NAMES, _POOLER)):
        return None
    shape = float_shape(signature, output)
    if len(shape) == 3 and files.is_architecture("ForTokenClassification"):
        return TOKEN_CLASSIFICATION
    is_labelled = files.is_architecture("Classification") or signature.outputs[output].labels
    return TEXT_CLASSIFICATION if len(shape) == 2 and shape[1] != 1 and is_labelled else None


def classifier_output(signature: Signature, own: TextConfig, task: str) -> Found:
    rank = 3 if task == TOKEN_CLASSIFICATION else 2
    usable = [name for name in signature.outputs if len(float_shape(signature, name)) == rank]
    if own.output in usable:
        return own.output, "config"
    if own.output or not ("logits" in usable or len(usable) == 1):
        raise Unsuitable(
            f"text.output must name a float output of rank {rank}; it has {quoted_list(usable)}"
        )
    return "logits" if "logits" in usable else usable[0], "the graph"


def choose_output(
    signature: Signature, files: TextFiles, own: TextConfig, server: TextConfig
) -> tuple[str, str]:
    """Its name, and what chose it."""
    ranks = {name: len(float_shape(signature, name)) for name in signature.outputs}
    usable = [name for name, rank in ranks.items() if 1 <= rank <= 3]
    if not usable or own.output not in (None, *usable):
        raise Unsuitable(
            f"{'text.output must name' if usable else 'it needs'} a float output of rank 1 to 3; "
            f"it has {quoted_list(usable)}"
        )
    if own.output:
        return own.output, "config"
    has_recipe = files.has(MODULES_FILE) or files.has(POOLING_FILE)
    if server.output and server.output in usable and not has_recipe and "logits" not in usable:
        return server.output, "--config"
    if own.pooling:
        usable = [n for n in usable if ranks[n] == (2 if own.pooling == "none" else 3)] or usable
    if named := next((name for name in _ANSWER_NAMES + _STATE_NAMES if name in usable), None):
        return named, "the graph"
    if has_recipe or server.pooling not in (None, "none"):
        usable = [name for name in usable if ranks[name] == 3] or usable
    if len(usable) == 1 and (own.pooling or not _may_be_a_head(signature, files, usable[0])):
        return usable[0], "the graph"
    if server.output and server.output in usable:
        return server.output, "--config"
    raise Unsaid(
        f"nothing says which output is its answer; it has {quoted_list(usable)}", "output: NAME"
    )


def _may_be_a_head(signature: Signature, files: TextFiles, output: str) -> bool:
    """Whether it looks like vectors, and yet may be the work of a layer for another task."""
    is_classifier = files.is_architecture("Classification")
    has_columns = float_shape(signature, output)[1:] not in ((), (1,))
    return output == _POOLER or (is_classifier and has_columns and not files.has(MODULES_FILE))
