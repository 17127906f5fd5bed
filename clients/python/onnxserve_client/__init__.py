"""A client for onnxserve: numpy in and out, over gRPC or REST, sync and asyncio.

`__all__` is the whole public surface; every submodule is internal.
"""

from onnxserve_client._client import AsyncClient, Client
from onnxserve_client._endpoint import Tls
from onnxserve_client._errors import (
    CallError,
    Conflict,
    ConnectionFailed,
    DeadlineExceeded,
    Forbidden,
    InvalidInput,
    NotFound,
    ServerError,
    TooLarge,
    Unauthenticated,
    Unavailable,
)
from onnxserve_client._metadata import ModelMetadata, ValueInfo
from onnxserve_client._sequence import SequenceStep

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "CallError",
    "Client",
    "Conflict",
    "ConnectionFailed",
    "DeadlineExceeded",
    "Forbidden",
    "InvalidInput",
    "ModelMetadata",
    "NotFound",
    "SequenceStep",
    "ServerError",
    "Tls",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "ValueInfo",
    "__version__",
]
