"""Imports a model.py, in a thread that then runs it. A process does this for one build."""

import asyncio
import dataclasses
import functools
import importlib
import io
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import uvloop

from onnxserve.analysis.batch_layout import BatchingVerdict
from onnxserve.config.model_config import ModelConfig
from onnxserve.control import messages as control
from onnxserve.core.errors import LoadFailed
from onnxserve.core.signature import Signature
from onnxserve.models.declared import declared_model, declared_signature, warm_up_on_samples
from onnxserve.models.fingerprint import folder_fingerprint
from onnxserve.models.loader import Loader, as_load_failure
from onnxserve.models.model import Model
from onnxserve.models.public_signature import public_signature
from onnxserve.models.python import triton_utils
from onnxserve.models.python.failures import load_failure_of
from onnxserve.models.python.marks import Marks
from onnxserve.models.python.other_models import OtherModels
from onnxserve.models.python.own_code import OwnCode
from onnxserve.models.python.queue import PythonQueue
from onnxserve.models.python.triton_code import TritonCode
from onnxserve.models.python.work import Code
from onnxserve.scheduling.scheduler import StuckWatch

# Long enough to download weights. The server is not ready while a load goes on.
_LOAD_TIMEOUT_S = 600.0
# The model's folder is imported as this package, so that `from . import x` works as in Triton.
_PACKAGE = "onnxserve_model"


class _Loaded(NamedTuple):
    code: Code
    config: ModelConfig  # Triton's code may complete it.
    signature: Signature


class PythonLoader:
    def __init__(
        self,
        loader: Loader,
        board: memoryview,
        stuck_timeout_s: float,
        report: Callable[[object], None],
    ) -> None:
        self.others = OtherModels()
        self._marks = Marks(board)
        self._loader = loader
        self._stuck_timeout_s = stuck_timeout_s
        self._report = report

    def forget_lost_links(self) -> None:
        self.others.forget_lost_links()
        self._marks.keep_only(self.others.links)

    async def load(self, build: control.Build) -> Model:
        """Raises LoadFailed."""
        with as_load_failure(build):
            return await self._load(build)

    async def _load(self, build: control.Build) -> Model:
        fingerprint = await asyncio.to_thread(folder_fingerprint, build, _folders(build)[1])
        loaded, started = Future[_Loaded](), Future[PythonQueue]()
        thread = threading.Thread(
            target=self._live, args=(build, loaded, started), name="code", daemon=True
        )
        thread.start()
        if not (await asyncio.wait([asyncio.wrap_future(loaded)], timeout=_LOAD_TIMEOUT_S))[0]:
            raise LoadFailed(f"its code was still loading after {_LOAD_TIMEOUT_S:.0f} seconds")
        code, config, signature = loaded.result()
        stuck = control.MustRestart(build.serial, control.STUCK_RUN)
        queue = PythonQueue(
            *(code, config, self._loader.default_queue_bytes),
            functools.partial(self._marks.note_start, build.serial),
            StuckWatch(self._stuck_timeout_s, functools.partial(self._report, stuck)),
        )
        started.set_result(queue)

        async def release() -> None:
            queue.stop()
            await asyncio.to_thread(thread.join)

        public = public_signature(signature, config)
        task = await asyncio.to_thread(self._loader.load_task, build.path, public, {}, config)
        model = declared_model(
            *(dataclasses.replace(build, config=config), signature, task, self._loader.values),
            fingerprint=fingerprint,
            running={"interface": code.interface, "sessions": 1},
            batching=_verdict(code, config),
            queue=queue,
            release=release,
        )
        await self._warm_up(model)
        return model

    async def _warm_up(self, model: Model) -> None:
        try:
            await warm_up_on_samples(model, self._loader.values)
        except LoadFailed:
            if not self.others.was_called_in_warm_up:
                raise
        if self.others.was_called_in_warm_up:
            model.warm_up_doubt = "its samples call other models, which warm-up cannot"
            model.warnings.clear()

    def _live(
        self, build: control.Build, loaded: Future[_Loaded], started: Future[PythonQueue]
    ) -> None:
        """The code's thread."""
        asyncio.set_event_loop(loop := uvloop.new_event_loop())
        try:
            found = self._code_of(build, loop)
        except BaseException as error:  # `sys.exit` too.
            loaded.set_exception(load_failure_of(error, build.name, _folders(build)[1]))
            return
        loaded.set_result(found)
        started.result().serve(loop)
        found.code.close()

    def _code_of(self, build: control.Build, loop: asyncio.AbstractEventLoop) -> _Loaded:
        folder, model_folder = _folders(build)
        module = _imported(build.path, model_folder)
        if model_class := getattr(module, "TritonPythonModel", None):
            triton = TritonCode(model_class, build, model_folder, self.others, loop)
            return _Loaded(triton, triton.config, triton.signature)
        if not callable(getattr(module, "predict", None)):
            raise LoadFailed(f"{build.path.name} has neither `predict` nor `TritonPythonModel`")
        signature = declared_signature(build.config)
        own = OwnCode(module, build.name, signature, self.others)
        own.load(folder, loop)
        return _Loaded(own, build.config, signature)


def _folders(build: control.Build) -> tuple[Path, Path]:
    """The version's and the model's, in the private copy. Without numbers they are the same."""
    folder = build.path.parents[len(Path(build.config.file or build.path.name).parts) - 1]
    return folder, folder.parent if folder.name == str(build.version) else folder


def _imported(path: Path, model_folder: Path) -> ModuleType:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What it prints goes to the log.
    sys.path[:0] = dict.fromkeys([str(path.parent), str(model_folder)])
    sys.modules["triton_python_backend_utils"] = triton_utils
    triton_utils._model_dir = str(path.parent)
    sys.modules[_PACKAGE] = package = ModuleType(_PACKAGE)
    package.__path__ = [str(path.parent)]
    module = importlib.import_module(f"{_PACKAGE}.{path.stem}")
    sys.modules.setdefault(path.stem, module)  # A neighbour that imports it gets this one.
    return module


def _verdict(code: Code, config: ModelConfig) -> BatchingVerdict:
    if code.max_rows:
        reason = f"`execute` gets up to {code.max_rows} rows of requests at once"
        return BatchingVerdict(config.batching.mode, active=True, reason=reason)
    at_once = f", for up to {config.batching.max_rows} at once" if code.is_async else ""
    return BatchingVerdict(config.batching.mode, reason=f"its code runs for each request{at_once}")
