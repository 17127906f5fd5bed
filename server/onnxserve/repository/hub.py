"""Downloads `hf://ORG/REPO[/PATH][@REVISION]` into Hugging Face's own cache."""

import contextlib
import posixpath
import re
from pathlib import Path

from onnxserve.core.errors import LoadFailed, StartupFailed
from onnxserve.core.extras import require_extra
from onnxserve.core.text_files import TEXT_FILES
from onnxserve.schemas.model_file import read_outline, weights_files

SCHEME = "hf://"

_ADDRESS = re.compile(rf"{SCHEME}([\w.-]+)/([\w.-]+)(?:/([^@]*))?(?:@(.+))?")
_DEFAULT_PATH = "onnx/model.onnx"


def download(address: str) -> tuple[str, Path]:
    """The repository's name and the model's path. The library shows a progress bar."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise StartupFailed(f"{address} is not of the form {SCHEME}ORG/REPO[/PATH][@REVISION]")
    require_extra("hf", "huggingface_hub", address)
    from huggingface_hub import errors, hf_hub_download

    owner, name, file, revision = match.groups()
    file = file or _DEFAULT_PATH

    def fetch(path: str, revision: str | None) -> Path:
        return Path(hf_hub_download(f"{owner}/{name}", path, revision=revision))

    try:
        model = fetch(file, revision)
        # The snapshot's folder is named for its commit: the branch may move between two files.
        commit = model.parents[file.count("/")].name
        with contextlib.suppress(LoadFailed):  # Loading it will say why.
            for location in weights_files(read_outline(model)):
                if not location.startswith("/") and ".." not in location.split("/"):
                    fetch(posixpath.join(posixpath.dirname(file), location), commit)
        for companion in TEXT_FILES:  # Most repositories have only some of them.
            with contextlib.suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
                fetch(companion, commit)
    except Exception as error:  # The library's errors, and its HTTP client's, share no base.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise StartupFailed(f"cannot download {file} of {address}: {reason}") from None
    return name, model
