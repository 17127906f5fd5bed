"""Downloads `hf://ORG/REPO[/PATH][@REVISION]` into Hugging Face's own cache."""

import contextlib
import logging
import posixpath
import re
from pathlib import Path

from onnxserve.core.errors import LoadFailed, StartupFailed
from onnxserve.core.extras import require_extra
from onnxserve.core.text_files import TEXT_FILES
from onnxserve.schemas.model_file import read_outline, weights_files

log = logging.getLogger(__name__)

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

    logging.getLogger("huggingface_hub").handlers.clear()  # Ours has its warnings too.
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
        withheld = []
        for file in TEXT_FILES:
            try:
                fetch(file, commit)
            except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
                # Most repositories have only some of them. But to take the hub's trouble for
                # absence would change the model's vectors. With no hub, the cache has the say.
                status = _status_of(error)
                if status == 403 or (status is None and error.__cause__):
                    withheld.append(file)
                elif status not in (None, 404):
                    raise
    except Exception as error:  # The library's errors, and its HTTP client's, share no base.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise StartupFailed(f"cannot download {file} of {address}: {reason}") from None
    if withheld:  # Some mirrors say 403 for a file that they lack.
        log.info(
            "%s is served without %s, which the hub did not give", address, ", ".join(withheld)
        )
    return name, model


def _status_of(error: Exception) -> int | None:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)
