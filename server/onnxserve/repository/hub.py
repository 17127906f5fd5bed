"""Downloads `hf://ORG/REPO[@REVISION][/PATH]` into Hugging Face's own cache."""

import contextlib
import hashlib
import logging
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from onnxserve.config.task_files import (
    ARCHITECTURE_FILE,
    IMAGE_FILES,
    MODULES_FILE,
    SENTENCE_FILES,
    TEXT_FILES,
)
from onnxserve.core.errors import LoadFailed, StartupFailed, quoted_list
from onnxserve.repository import hub_origin
from onnxserve.repository.layout import advice_on_parts
from onnxserve.repository.other_formats import EXPORT_WITH_OPTIMUM
from onnxserve.schemas.model_file import may_take_pictures, read_outline, weights_files
from onnxserve.telemetry.logs import drop_own_handlers

log = logging.getLogger(__name__)

SCHEME = "hf://"
FORM = f"{SCHEME}ORG/REPO[@REVISION][/PATH]"

_REPOSITORY = rf"{SCHEME}(?:models/)?(?P<repository>[\w.-]+/[\w.-]+)"
# A revision may hold slashes, so what follows it is a path only if it ends as a model's does.
_ADDRESSES = (
    re.compile(
        _REPOSITORY + r"@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)/(?P<file>.+\.(?i:onnx|ort))"
    ),
    re.compile(_REPOSITORY + r"(?:/(?P<file>[^@]*))?(?:@(?P<revision>.+?)/?)?"),
)
_DEFAULT_PATH = "onnx/model.onnx"
_GONE_OR_CLOSED = (401, 403, 404, 410)


class _HubFailed(StartupFailed):
    status: int | None = None


@dataclass(frozen=True, slots=True)
class _Snapshot:
    repository: str
    revision: str | None

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._asking(f"download {file}"):
            return Path(hf_hub_download(self.repository, file, revision=self.revision))

    def pinned(self, file: str) -> tuple["_Snapshot", Path]:
        """At the commit that the file came from, since a branch may move between two files."""
        path = self.fetch(file)
        return _Snapshot(self.repository, path.parents[file.count("/")].name), path

    def files(self) -> set[str]:
        """Only this says that a file is absent: a download can fail for many other reasons."""
        from huggingface_hub import list_repo_files

        with self._asking("list the files"):
            return set(list_repo_files(self.repository, revision=self.revision))

    @contextlib.contextmanager
    def _asking(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library's errors, and its HTTP client's, share no base.
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            failure = _HubFailed(f"cannot {action} of {SCHEME}{self.repository}: {reason}")
            responses = (getattr(each, "response", None) for each in (error, error.__cause__))
            failure.status = next((r.status_code for r in responses if r is not None), None)
            raise failure from None


def parse_address(address: str) -> tuple[str, str | None, str]:
    """The repository, revision and file. The revision may also come last, after the path."""
    match = next(filter(None, (each.fullmatch(address) for each in _ADDRESSES)), None)
    if not match:
        raise StartupFailed(f"{address} is not of the form {FORM}")
    revision = match["revision"] and unquote(match["revision"])
    return match["repository"], revision, match["file"] or _DEFAULT_PATH


def download(address: str) -> tuple[str, Path]:
    """The repository's name and the model's path. The library shows a progress bar."""
    repository, revision, file = parse_address(address)
    from huggingface_hub.utils import logging as hub_logging

    drop_own_handlers(hub_logging.get_logger())
    name, snapshot = repository.partition("/")[2], _Snapshot(repository, revision)
    try:
        snapshot, model = snapshot.pinned(file)
    except _HubFailed as failure:
        raise StartupFailed(_why_absent(snapshot, file) or str(failure)) from None
    try:
        outline = read_outline(model)
    except LoadFailed:  # Loading it will say why.
        return name, model
    tensor_files = {model.name: model} | {
        location: snapshot.fetch(posixpath.join(posixpath.dirname(file), location))
        for location in weights_files(outline)
        if not location.startswith("/") and ".." not in location.split("/")
    }
    if any(each.name == "input_ids" for each in outline.graph.input):
        wanted = TEXT_FILES
    elif may_take_pictures(outline):
        wanted = IMAGE_FILES
    else:
        return name, model
    try:
        return name, _model_folder(snapshot, file, tensor_files, wanted) / model.name
    except _HubFailed as failure:
        if wanted is TEXT_FILES:
            raise
        log.warning("%s; it may take only tensors", failure)  # As from a cache, with no hub.
        return name, model
    except OSError as error:
        raise StartupFailed(f"cannot keep the files of {address}: {error}") from None


def _why_absent(snapshot: _Snapshot, file: str) -> str:
    """Empty if the hub does not say. The library blames the connection for most refusals."""
    revision = f"@{quote(snapshot.revision, safe='')}" if snapshot.revision else ""
    source = f"{SCHEME}{snapshot.repository}{revision}"
    try:
        listed = snapshot.files()
    except _HubFailed as failure:
        if failure.status not in _GONE_OR_CLOSED:
            return ""
        return (
            f"the hub answers {failure.status} for {source}: check the name and the revision, "
            "and for a private or gated repository set HF_TOKEN"
        )
    if file in listed:
        return ""
    models = sorted((each for each in listed if each.lower().endswith(".onnx")), key=_plainest)
    if not models:
        return (
            f"{source} has no .onnx file: {EXPORT_WITH_OPTIMUM}, or look for a repository that "
            "holds an export of it, as those of onnx-community and Xenova do"
        )
    sources = [f"{source}/{each}" for each in models]
    advice = advice_on_parts(sources) or f". Name one, as in {sources[0]}"
    return f"{source} has no {file}; it has {quoted_list(models)}{advice}"


def _plainest(file: str) -> tuple[int, str]:
    """Variants add to the name, as in `model_fp16.onnx`."""
    return len(file), file


def _model_folder(
    snapshot: _Snapshot, file: str, tensor_files: dict[str, Path], wanted: Sequence[str]
) -> Path:
    """It appears whole or not at all, so a later start finds the same files without the hub."""
    from huggingface_hub import cached_assets_path

    home = cached_assets_path("onnxserve", snapshot.repository, "models").resolve()
    # Relative, so that the two caches can move together.
    links = {
        name: os.path.relpath(path.parent.resolve() / path.name, (home / "any" / name).parent)
        for name, path in tensor_files.items()
    }
    digest = hashlib.sha256(repr((sorted(links.items()), wanted)).encode()).hexdigest()[:16]
    folder = home / f"whole-{digest}"
    if folder.is_dir():
        return folder
    task_files = _own_files(snapshot, file, wanted)
    try:
        if wanted is TEXT_FILES:
            task_files = _origin_text_files(snapshot.repository, task_files) | task_files
    except _HubFailed as failure:
        if failure.status not in _GONE_OR_CLOSED:
            raise
        log.warning("%s", failure)
        folder = home / f"partial-{digest}"  # A token may open the origin to the next start.
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        # Copies, since a link into a cache that has been pruned would pass for an absent file.
        draft = Path(scratch, "draft")
        for name in (*task_files, *links):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if name in links:
                (draft / name).symlink_to(links[name])
            else:
                shutil.copyfile(task_files[name], draft / name)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another start has made the same.
                raise
    return folder


def _own_files(snapshot: _Snapshot, file: str, wanted: Sequence[str]) -> dict[str, Path]:
    """From the model's folder, or from above its `onnx` or version folder."""
    own = PurePosixPath(file).parent
    folders = [own.parent, own] if own.name == "onnx" or own.name.isdigit() else [own]
    listed = snapshot.files()
    places = {
        name: place
        for name in wanted
        for folder in folders
        if (place := str(folder / name)) in listed
    }
    return {name: snapshot.fetch(place) for name, place in places.items()}


def _origin_text_files(repository: str, own: dict[str, Path]) -> dict[str, Path]:
    """sentence-transformers' files of the model that this one is an export of, if it needs them."""
    if MODULES_FILE in own or ARCHITECTURE_FILE not in own:
        return {}
    name = hub_origin.named_origin(repository, own[ARCHITECTURE_FILE])
    if name is None:
        return {}
    origin, architecture = _Snapshot(name, None).pinned(ARCHITECTURE_FILE)
    if not hub_origin.is_same_architecture(own[ARCHITECTURE_FILE], architecture):
        log.warning("%s names %s as its origin, which is another architecture", repository, name)
        return {}
    listed = origin.files()
    found = {file: origin.fetch(file) for file in SENTENCE_FILES if file in listed}
    if found:
        log.info("%s takes its text settings from %s@%s", repository, name, origin.revision)
    return found
