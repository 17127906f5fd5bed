"""Whether a model is given plain tokens, as the server would give it."""

from onnxserve.config.task_files import (
    ARCHITECTURE_FILE,
    MODULES_FILE,
)
from onnxserve.core.signature import Signature
from onnxserve.tasks.files import Unsuitable
from onnxserve.tasks.text.files import TextFiles, Unsaid
from onnxserve.tasks.text.graph import (
    POSITIONS,
)


def check_processing(files: TextFiles, signature: Signature, is_plain: bool) -> None:
    """Refuses a model that is given something other than the text's tokens."""
    name = files.encoder_file
    if "message" in files.section(name, "modality_config"):
        raise Unsuitable(f"its {name} puts each text into a chat template, which is not supported")
    for key in ("query_length", "document_length", "query_expansion"):
        if files.get(name, key):
            raise Unsuitable(f"its {name} sets {key}, which is not supported")
    # sentence-transformers uses the template of any model that it did not save itself.
    if not (files.has(MODULES_FILE) or is_plain) and (template := files.chat_template_file()):
        raise Unsaid(
            f"its {template} has a chat template, which is not supported, and nothing says that "
            "it takes plain text",
            'prefix: ""',
        )
    if files.model_type().startswith("siglip"):
        raise Unsuitable("SigLIP needs its texts padded without a mask, which is not supported")
    if POSITIONS in signature.inputs and not files.model_type():
        raise Unsuitable(
            f"it has no {ARCHITECTURE_FILE} with a model_type to say where its {POSITIONS} start"
        )
