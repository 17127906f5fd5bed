"""Which config files hold for a model and for each version, and in what order. Blocks."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onnxserve.config.checks import ConfigError
from onnxserve.config.layers import Layer, model_config
from onnxserve.config.model_config import CPU_ONLY, ModelConfig
from onnxserve.config.pipelines import PYTHON
from onnxserve.config.settings import Settings
from onnxserve.core.errors import StartupFailed, quoted
from onnxserve.repository import layout
from onnxserve.repository.config_files import (
    ConfigFile,
    LabelFile,
    read_defaults,
    read_model_config,
)
from onnxserve.repository.layout import Origin, Place, Sought
from onnxserve.repository.model_files import is_open_for_writing

_CONFIG_LIKE = re.compile(r"(.+?)(\.onnx)?\.(ya?ml|pbtxt)(\.txt)?")
# A larger file is more likely a data set or a graph, and would take long to parse.
_MAX_ORPHAN_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class Layers:
    """Settings, lowest first."""

    layers: tuple[Layer, ...] = ()
    paths: tuple[Path, ...] = ()  # Every file that they came from.
    label_files: tuple[LabelFile, ...] = ()
    ensemble_path: Path | None = None  # The file whose steps hold.

    def under(self, files: Iterable[ConfigFile], without: str = "") -> "Layers":
        layers, paths, label_files = self.layers, self.paths, self.label_files
        ensemble_path = self.ensemble_path
        for file in files:
            if "ensemble" in file.layer:
                ensemble_path = next(iter(file.stamps)) if file.layer["ensemble"] else None
            layers += ({key: value for key, value in file.layer.items() if key != without},)
            paths += tuple(file.stamps)
            label_files = file.label_files if "labels" in file.layer else label_files
        return Layers(layers, paths, label_files, ensemble_path)

    def config(self) -> ModelConfig:
        return model_config(*self.layers)

    def model_file(self) -> str | None:
        return next((each["file"] for each in reversed(self.layers) if "file" in each), None)

    def sought(self) -> Sought:
        file = self.model_file()
        is_python = (file or "").endswith(".py") or any(
            each.get("kind") == PYTHON for each in self.layers
        )
        has_signature = any(each.get("outputs") for each in self.layers)
        return Sought(file, is_python, has_signature, self.ensemble_path)


class ConfigReader:
    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        """Raises StartupFailed if the server-wide defaults are bad."""
        self._warn = warn
        self._defaults_path = settings.config_path
        self._defaults: ConfigFile | None = None
        self.has_stale_defaults = False  # Their file has gone bad since they were read.
        self._flags = settings.model_defaults
        self._read: dict[Path, ConfigFile] = {}
        self._read_before: Mapping[Path, ConfigFile] = {}
        self._recorded: dict[Path, ConfigFile] = {}
        self._paths_by_folder: dict[Path, list[Path]] = {}
        self._refresh_defaults()

    def begin_scan(self) -> bool:
        """Whether the server-wide defaults have changed."""
        self._read, self._recorded, self._paths_by_folder = {}, {}, {}
        before = self._defaults
        self._refresh_defaults()
        return self._defaults is not before

    @contextlib.contextmanager
    def recording(self, before: Mapping[Path, ConfigFile]) -> Iterator[dict[Path, ConfigFile]]:
        """Gives the files that are read meanwhile. Of `before`, only changed ones are parsed."""
        self._read_before, self._recorded = before, {}
        try:
            yield self._recorded
        finally:
            self._read_before, self._recorded = {}, {}

    def of_model(self, place: Place) -> Layers:
        """Raises ConfigError."""
        base = Layers((self._defaults.layer if self._defaults else {}, self._flags))
        if place.is_folder:
            beside = place.path.parent / place.name
            outer = layout.yaml_paths(beside) if place.origin is Origin.REPOSITORY else []
            own = self._files(place, layout.config_paths(place.path), is_certain=True)
            return base.under([*self._files(place, outer), *own])
        own = self._files(place, layout.yaml_paths(place.path.with_suffix("")), is_certain=True)
        return base.under(self._of_folders_around(place), without="versions").under(own)

    def of_version(self, place: Place, model: Layers, folder: Path, file: Path | None) -> Layers:
        """Adds the config of the version's folder, and that of its file. Raises ConfigError."""
        if not place.is_folder:
            return model
        paths = layout.yaml_paths(folder / layout.CONFIG_STEM) if folder != place.path else []
        paths += layout.yaml_paths(file.with_suffix("")) if file else []
        files = self._files(place, [path for path in paths if path not in model.paths])
        for each in files:
            if "versions" in each.layer and folder != place.path:
                raise ConfigError(f"the key 'versions' belongs in {place.name}/config.yaml")
        return model.under(files, without="versions")

    def sought_in(self, place: Place, model: Layers, folder: Path) -> Sought:
        try:
            return self.of_version(place, model, folder, None).sought()
        except ConfigError:  # It is reported for that version alone.
            return model.sought()

    def warn_of_unread(
        self,
        stems: Mapping[Path, Collection[str]],
        owned: Container[Path],
        read: Container[Path],
    ) -> None:
        """Of files in these folders that look like the config of one of the stems, but are not.

        The `owned` folders hold nothing but models, so there settings of any name count.
        """
        for folder, names in stems.items():
            with contextlib.suppress(OSError):
                for entry in layout.visible_entries(folder):
                    match = _CONFIG_LIKE.fullmatch(entry.name.lower())
                    if not match or (path := folder / entry.name) in read:
                        continue
                    if self._is_defaults_file(path):
                        continue
                    is_named_so = match[1] == layout.CONFIG_STEM or match[1] in names
                    if is_named_so or (folder in owned and self._is_orphan(path)):
                        self._warn(
                            f"{path} is not read: settings go in NAME.yaml beside NAME.onnx, "
                            "in NAME/config.yaml or NAME/config.pbtxt, or in NAME/1/config.yaml"
                        )

    def _is_orphan(self, path: Path) -> bool:
        """Whether it holds settings, and no model of its name lies beside it."""
        if os.path.lexists(path.with_suffix("")) or os.path.lexists(path.with_suffix(".onnx")):
            return False
        if not path.is_file() or path.stat().st_size > _MAX_ORPHAN_BYTES:
            return False
        return bool(self._read_file(path).layer)

    def _of_folders_around(self, place: Place) -> list[ConfigFile]:
        """A file that is served by itself has the settings that it would have with its folder."""
        if place.origin is Origin.SUPPLIED:
            return []
        file = place.path
        folders = layout.folders_around(file) if place.origin is Origin.NAMED else [file.parent]
        paths = [path for folder in folders for path in self._config_paths_of(folder)]
        files = self._files(place, paths)
        if not files:
            return []
        named = Layers().under(files).model_file()
        meant = [folder / (named or layout.MODEL_FILE) for folder in folders]
        is_meant = os.path.normpath(file) in map(os.path.normpath, meant)
        if is_meant or not (named or any(each.exists() for each in meant)):
            return files
        self._warn(
            f"model {quoted(place.name)}: {paths[-1]} is for {meant[0].name}; "
            f"the settings of {file.name} go in {file.stem}.yaml"
        )
        return []

    def _config_paths_of(self, folder: Path) -> list[Path]:
        """Once in each scan, however many model files lie there."""
        if folder not in self._paths_by_folder:
            is_a_files_own = (folder / f"{layout.CONFIG_STEM}.onnx").exists()
            self._paths_by_folder[folder] = [] if is_a_files_own else layout.config_paths(folder)
        return self._paths_by_folder[folder]

    def _files(
        self, place: Place, paths: Iterable[Path], is_certain: bool = False
    ) -> list[ConfigFile]:
        """Unless it `is_certain` to be the model's, a file may be --config or another program's."""
        files = []
        for path in paths:
            if not is_certain and self._is_defaults_file(path):
                continue
            file = self._read_file(path)
            if file.is_foreign and not is_certain:
                self._warn(f"{path} is not read: most of its keys are not model settings")
                continue
            if file.problem:
                folder = "" if is_certain else f"{path.absolute().parent.name}/"
                raise ConfigError(folder + file.problem)
            for warning in file.warnings:
                self._warn(f"model {quoted(place.name)}: {warning}")
            files.append(self._under_cpu_flag(place, file) if path.suffix == ".pbtxt" else file)
        return files

    def _under_cpu_flag(self, place: Place, file: ConfigFile) -> ConfigFile:
        """`--execution-providers cpu` wins over config.pbtxt, so that any machine can serve it."""
        key, session = "execution_providers", file.layer["session"]
        if self._flags.get("session", {}).get(key) != CPU_ONLY or key not in session:
            return file
        if session[key] != CPU_ONLY:
            self._warn(
                f"model {quoted(place.name)}: config.pbtxt asks for {session[key][0].name}, "
                "and --execution-providers cpu wins"
            )
        return replace(file, layer=file.layer | {"session": session | {key: CPU_ONLY}})

    def _read_file(self, path: Path) -> ConfigFile:
        file = self._read.get(path) or self._read_before.get(path)
        if file is None or not file.is_current():
            file = read_model_config(path)
        self._read[path] = self._recorded[path] = file
        return file

    def _is_defaults_file(self, path: Path) -> bool:
        return bool(self._defaults_path and self._defaults_path.resolve() == path.resolve())

    def _refresh_defaults(self) -> None:
        self.has_stale_defaults = False
        if self._defaults_path is None:
            return
        try:
            if self._defaults and (
                self._defaults.is_current() or is_open_for_writing(self._defaults_path)
            ):
                return
            fresh = read_defaults(self._defaults_path)
        except OSError as error:
            fresh = ConfigFile({}, {}, problem=f"{self._defaults_path}: {error.strerror}")
        if not fresh.problem:
            self._defaults = fresh
        elif self._defaults is None:
            raise StartupFailed(fresh.problem)
        else:
            self.has_stale_defaults = True
            self._warn(f"{fresh.problem}; the previous defaults stay in effect")
