"""Lets StringNormalizer, and so a default TF-IDF export, load without the en_US.UTF-8 locale.

The operator needs a locale only to change letter case, and C.UTF-8 has the same Unicode tables.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxserve.core.element_types import STRING
from onnxserve.core.value_types import TensorType
from onnxserve.runtime.small_graphs import small_session
from onnxserve.schemas.model_file import all_nodes
from onnxserve.schemas.onnx_messages import onnx_pb

_DEFAULT_SPELLINGS = {b"", b"en_us", b"en_us.utf-8", b"en_us.utf8"}
_STAND_IN = b"C.UTF-8"


def with_available_locales(source: Path | bytes, outline: onnx_pb.ModelProto) -> Path | bytes:
    """`source` itself, or a copy in memory whose nodes name the stand-in locale."""
    locales = {_locale_of(node) for node in _normalizers(outline)}
    missing = {name for name in locales if name.lower() in _DEFAULT_SPELLINGS and not _works(name)}
    if not missing:
        return source
    model = onnx_pb.ModelProto.FromString(
        source if isinstance(source, bytes) else source.read_bytes()
    )
    for node in _normalizers(model):
        if _locale_of(node) in missing:
            _set_locale(node, _STAND_IN)
    return bytes(model.SerializeToString())


def _normalizers(model: onnx_pb.ModelProto) -> Iterator[onnx_pb.NodeProto]:
    return (node for node in all_nodes(model) if node.op_type == "StringNormalizer")


def _locale_of(node: onnx_pb.NodeProto) -> bytes:
    return next((bytes(each.s) for each in node.attribute if each.name == "locale"), b"")


def _set_locale(node: onnx_pb.NodeProto, locale: bytes) -> None:
    present = next((each for each in node.attribute if each.name == "locale"), None)
    (present or node.attribute.add(name="locale", type="STRING")).s = locale


@functools.cache
def _works(locale: bytes) -> bool:
    """Asks the runtime itself, since `locale.setlocale` would affect every thread."""
    node = onnx_pb.NodeProto(op_type="StringNormalizer", input=["text"], output=["lower"])
    node.attribute.add(name="case_change_action", type="STRING", s=b"LOWER")
    if locale:
        _set_locale(node, locale)
    try:
        session = small_session([node], {"text": TensorType(STRING, None)}, "lower")
        session.run(None, {"text": np.array(["A"], STRING.dtype)})
    except Exception:  # The runtime's exceptions share no narrower base.
        return False
    return True
