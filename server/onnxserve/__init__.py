"""A gRPC and REST inference server for ONNX models.

`Server` starts the server from a program, and `Engine` runs models in the program's own process.
`__all__` is the whole public Python surface; every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING

from onnxserve.core.errors import (
    DeadlineExceeded,
    InvalidInput,
    ModelFailed,
    ModelNotFound,
    ServeError,
    StartupFailed,
    TooLarge,
    Unavailable,
)

__version__ = "0.1.0"
__all__ = [
    "DeadlineExceeded",
    "Engine",
    "InvalidInput",
    "ModelFailed",
    "ModelMetadata",
    "ModelNotFound",
    "Outputs",
    "ServeError",
    "Server",
    "StartupFailed",
    "TooLarge",
    "Unavailable",
    "ValueMetadata",
    "__version__",
]

# Imported at first use, so that `import onnxserve` is instant.
_MODULES = {
    "Server": "library.server",
    "Engine": "library.engine",
    **dict.fromkeys(("ModelMetadata", "Outputs", "ValueMetadata"), "library.results"),
}

if TYPE_CHECKING:
    from onnxserve.library.engine import Engine
    from onnxserve.library.results import ModelMetadata, Outputs, ValueMetadata
    from onnxserve.library.server import Server
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
