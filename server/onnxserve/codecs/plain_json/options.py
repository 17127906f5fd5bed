"""Reads what a plain JSON body has beside its `instances` or `inputs`."""

from collections.abc import Mapping
from typing import Any

from onnxserve.codecs.json_values.parsing import shown
from onnxserve.codecs.stray_keys import KnownKeys, spelt
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.signature import Signature

FRAME_KEYS = SPLIT, RECORDS = "dataframe_split", "dataframe_records"
_ONLY_SIGNATURE = "serving_default"
_KEYS = KnownKeys(
    ("instances", "inputs", "output_filter", "outputFilter", "signature_name", "signatureName"),
    spelt("output_filter", "outputs", "output_names") | spelt("signature_name"),
)


def read_options(document: Mapping[str, Any], signature: Signature) -> list[str]:
    """The output filter. Refuses any other member that it would be wrong to ignore."""
    if strays := list(_KEYS.strays(document, "the request")):
        for key in (key for key in FRAME_KEYS if key in strays):
            rival = "instances" if "instances" in document else "inputs"
            raise InvalidInput(f'the body has both "{rival}" and "{key}"; send one of them')
        parameters = document.get("parameters")  # Vertex AI's and KServe's, for a server's own use.
        for key in (*strays, *(parameters if type(parameters) is dict else ())):
            spec = signature.inputs.get(signature.find_input(key) or key)
            if key in signature.defaults or (spec and spec.optional):
                raise InvalidInput(
                    f"{quoted(key)} stands outside the inputs, where it would have no effect; "
                    'put it in each instance, or in "inputs"'
                )
    name = document.get("signature_name") or document.get("signatureName")
    if name and name != _ONLY_SIGNATURE:
        raise InvalidInput(
            f'"signature_name" is {shown(name)}, but an ONNX model has only the signature '
            f'"{_ONLY_SIGNATURE}"; leave it out, and choose outputs with "output_filter"'
        )
    names, other = document.get("output_filter"), document.get("outputFilter")
    if names is not None and other is not None:
        raise InvalidInput("the request has output_filter in both spellings")
    names = other if names is None else names
    names = [names] if type(names) is str else [] if names is None else names
    if type(names) is not list or (names and set(map(type, names)) != {str}):
        raise InvalidInput('"output_filter" must be a list of output names')
    return names
