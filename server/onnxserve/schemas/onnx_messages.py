"""The installed onnx package's protobuf classes, without importing the package.

`import onnx` takes over a second, most of it in ml_dtypes, and the server needs only the schema.
Registering the same file again is harmless, so a later `import onnx` still works.
"""

import importlib.util
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["onnx_pb"]


def _load_schema_module() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'onnx'", name="onnx")
    source = Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as onnx_pb
else:
    onnx_pb = _load_schema_module()
