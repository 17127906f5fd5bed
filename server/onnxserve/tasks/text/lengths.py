"""How many tokens a model takes, and where their positions start."""

from onnxserve.config.model_config import (
    TextConfig,
)
from onnxserve.config.task_files import (
    ARCHITECTURE_FILE,
    MODULES_FILE,
    TOKENIZER_CONFIG_FILE,
)
from onnxserve.tasks.files import Found, Unsuitable
from onnxserve.tasks.text.files import TextFiles

_DEFAULT_MAX_LENGTH = 512
# Their positions start after the padding token's id.
_OFFSET_POSITION_TYPES = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"),
    *("longformer", "luke", "xmod", "ibert", "data2vec-text", "esm", "lilt", "markuplm"),
    *("layoutlmv3", "clap", "clap_text_model", "altclip", "altclip_text_model"),
)


def read_padding_position(files: TextFiles) -> int | None:
    if files.model_type() not in _OFFSET_POSITION_TYPES:
        return None
    if files.get(ARCHITECTURE_FILE, "position_embedding_type") == "rotary":
        return None
    pad_id = files.get(ARCHITECTURE_FILE, "pad_token_id")
    return pad_id if type(pad_id) is int and files.model_type() != "mpnet" else 1


def read_max_length(
    files: TextFiles, own: TextConfig, server: TextConfig, fixed_length: int | None
) -> Found:
    def sane(*candidates: Found) -> list[Found]:  # A tokenizer with no limit says 1e30.
        return [each for each in candidates if type(each[0]) is int and 0 < each[0] < 10**7]

    name, positions = files.encoder_file, files.get(ARCHITECTURE_FILE, "max_position_embeddings")
    if not (own.max_length or files.has(name) or files.is_in_place("Transformer")):
        raise Unsuitable(
            f"its {MODULES_FILE} keeps the Transformer's settings in a folder that is not read; "
            f"copy {name} from there to beside {MODULES_FILE}, or set text.max_length"
        )
    if type(positions) is int and (padding_position := read_padding_position(files)) is not None:
        positions -= padding_position + 1
    stated = sane(
        (files.processing().get("max_length"), name),
        (files.tokenizer_arguments().get("model_max_length"), name),
        (files.get(name, "max_seq_length"), name),
    )
    limits = stated[:1] or sane(
        (files.get(TOKENIZER_CONFIG_FILE, "model_max_length"), TOKENIZER_CONFIG_FILE),
        (positions, ARCHITECTURE_FILE),
    )
    # What is meant for every model can shorten this one's length, but not add to it.
    limits += sane((server.max_length, "--config"))
    if own.max_length:
        limits = [(own.max_length, "config")]
    limits += sane((fixed_length, "the graph"))
    return min(limits, key=lambda each: each[0], default=(_DEFAULT_MAX_LENGTH, "default"))
