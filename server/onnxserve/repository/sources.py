"""Turns the sources on the command line into the versions to serve."""

from pathlib import Path

from onnxserve.core.control import WantedVersion
from onnxserve.core.errors import StartupFailed, quoted
from onnxserve.core.model_config import ModelConfig
from onnxserve.core.names import DEFAULT_MODEL, check_model_name
from onnxserve.core.settings import Settings

_DEMO_PATH = Path(__file__).parent.parent / "demo/iris.onnx"
_DEMO_SAMPLE = {"measurements": [[5.1, 3.5, 1.4, 0.2]]}


def wanted_versions(settings: Settings) -> list[WantedVersion]:
    config = ModelConfig(concurrency=settings.concurrency)
    wanted = [WantedVersion(name, 1, path, config) for name, path in map(_split, settings.sources)]
    if settings.model_path:
        name = settings.model_name or DEFAULT_MODEL
        wanted.append(WantedVersion(name, settings.model_version, settings.model_path, config))
    if settings.demo:
        demo_config = ModelConfig(settings.concurrency, samples=(_DEMO_SAMPLE,))
        wanted.append(WantedVersion("iris", 1, _DEMO_PATH, demo_config))
    if not wanted:
        raise StartupFailed("nothing to serve: give a model file, or try `onnxserve serve --demo`")
    names = set()
    for version in wanted:
        if not version.path.is_file():
            raise StartupFailed(f"{version.path} is not a model file: there is no such file")
        try:
            check_model_name(version.name)
        except ValueError as error:
            raise StartupFailed(f"{error}; give another with NAME=FILE") from None
        if version.name in names:
            raise StartupFailed(f"two models are named {quoted(version.name)}; use NAME=FILE")
        names.add(version.name)
    return wanted


def _split(source: str) -> tuple[str, Path]:
    name, separator, path = source.partition("=")
    if separator and not Path(source).exists():
        return name, Path(path).expanduser()
    return Path(source).stem, Path(source)
