"""What `--container` adds: the conventions of the image, and of the services that may run it."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from onnxserve.core.errors import StartupFailed
from onnxserve.repository.buckets.address import BUCKET_SCHEMES

# Where the server says how the health check can reach it. Python's own look for the temporary
# folder fails when the disk is full.
URL_FILE = Path(os.environ.get("TMPDIR") or "/tmp", "onnxserve-url")

_MOUNTED_MODELS = Path("/models")
_SAGEMAKER_MODEL = Path("/opt/ml/model")
_AZURE_MODELS = Path("/var/azureml-app/azureml-models")


def default_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """For flags. A flag, or its own variable, wins over these."""
    defaults: dict[str, str] = {}
    if _is_folder_or_closed(_SAGEMAKER_MODEL):
        defaults |= {
            "HTTP_PORT": environment.get("SAGEMAKER_BIND_TO_PORT") or "8080",
            "GRPC_PORT": "0",  # Nothing reaches it, and the containers of a pipeline share ports.
            "DRAIN_TIMEOUT": "25",  # SIGKILL comes after 30 seconds.
            "DEFAULT_MODEL": environment.get("SAGEMAKER_TRITON_DEFAULT_MODEL_NAME", ""),
        }
    if environment.get("AIP_MODE") or environment.get("AIP_HTTP_PORT"):
        defaults |= {
            "HTTP_PORT": environment.get("AIP_HTTP_PORT") or "8080",
            "HEALTH_ROUTE": environment.get("AIP_HEALTH_ROUTE", ""),
            "PREDICT_ROUTE": environment.get("AIP_PREDICT_ROUTE", ""),
        }
    return {f"ONNXSERVE_{name}": value for name, value in defaults.items()}


def default_source(environment: Mapping[str, str]) -> str:
    """For a command line that names none. Raises StartupFailed, saying what to do."""
    storage = environment.get("AIP_STORAGE_URI", "")
    if storage.startswith(BUCKET_SCHEMES):
        return storage
    named = (environment.get("AZUREML_MODEL_DIR", ""), storage)
    for folder in (
        *map(Path, filter(None, named)),
        _SAGEMAKER_MODEL,
        _AZURE_MODELS,
        _MOUNTED_MODELS,
    ):
        if _is_folder_or_closed(folder):
            if folder == _SAGEMAKER_MODEL:
                _require_readable_model(folder)
            return str(folder)
    if "://" in storage:
        raise StartupFailed(
            "AIP_STORAGE_URI is not read, since it is no folder or bucket: copy the models into "
            f"{_MOUNTED_MODELS} in an image of your own, or give an hf:// source"
        )
    raise StartupFailed(
        f"nothing to serve: mount a folder of models with `-v ./models:{_MOUNTED_MODELS}`, "
        "or put `--demo` or `hf://ORG/REPO` after the image's name"
    )


def _is_folder_or_closed(path: Path) -> bool:
    try:
        return path.is_dir()
    except PermissionError:  # Reading it will say so.
        return True


def _require_readable_model(folder: Path) -> None:
    """On SageMaker, only the image can choose its user."""
    paths = list(folder.rglob("*.onnx")) if _is_readable(folder) else [folder]
    if paths and not any(map(_is_readable, paths)):
        raise StartupFailed(
            f"user {os.geteuid()} may not read {paths[0]}, and SageMaker expects a container to "
            "run as root: build the image with `--build-arg RUN_AS=0:0`"
        )


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK, effective_ids=True)


def publish_url(url: str) -> None:
    with contextlib.suppress(OSError):  # The health check then says what is missing.
        URL_FILE.write_text(url)
