"""A gRPC and REST inference server for ONNX models.

The command line and the routes are the product. `__all__` is the whole public Python surface;
every submodule is internal.
"""

from onnxserve.core.errors import InvalidInput

__version__ = "0.1.0"
__all__ = ["InvalidInput", "__version__"]
