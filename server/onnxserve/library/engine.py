"""Models with their batching, in the process of a Python program."""

import asyncio
import os
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

from onnxserve.codecs.arrays.packing import pack
from onnxserve.core import sequences
from onnxserve.core.errors import (
    DeadlineExceeded,
    InvalidInput,
    StartupFailed,
    Unavailable,
    quoted,
)
from onnxserve.core.names import LABEL_PATTERN, ROUTING_KEY_HEADER, parse_version
from onnxserve.library.calls import Prediction, ask
from onnxserve.library.engine_settings import refuse_lacked
from onnxserve.library.engine_thread import EngineThread, LocalWorker
from onnxserve.library.keywords import Setting, Source, as_flags, as_sources
from onnxserve.library.results import ModelMetadata, Outputs, metadata_of
from onnxserve.routes.service import Service
from onnxserve.transports.http.asgi import AsgiApp, Message, Receive, Send, refusal, send_reply

_NOT_RUNNING = "the engine is not running; enter it with `async with`, such as in your lifespan"


class Engine:
    """What `onnxserve serve` does, without its ports and in this process.

        async with onnxserve.Engine("./models") as engine:
            outputs = await engine.predict("iris", {"measurements": rows})

    The keywords are the flags' names. Those for ports, workers and logs are refused, and the
    ONNXSERVE_ variables apply to the rest. Any event loop of the process may call an engine.

    Models with Python code or state, and those on a GPU or with `placement="process"`, run in child
    processes. The others run here, where `max_run_memory` holds for each session apart. Loading one
    replaces any allocator that the program has given `onnxruntime.create_and_register_allocator`
    by an unlimited one, which matters to sessions that it makes later with `use_env_allocators`.

    Two libraries can be told only through the environment. For onnxruntime, an engine sets
    ORT_DISABLE_TELEMETRY. For a bucket, it strips that cloud's variables and drops the empty ones.
    """

    def __init__(self, *sources: Source, **settings: Setting) -> None:
        self._sources, self._flags = as_sources(sources), as_flags(settings)
        refuse_lacked(self._flags)
        self._thread: EngineThread | None = None
        self._pid = 0
        self._lock = threading.Lock()

    async def start(self) -> Self:
        """Returns once the models are loaded. Raises StartupFailed."""
        with self._lock:
            if self._own_thread():
                raise RuntimeError("the engine has been started already")
            self._thread = thread = EngineThread(self._sources, self._flags)
            self._pid = os.getpid()
        try:
            if failure := await asyncio.wrap_future(thread.started):
                raise failure
        except BaseException:
            await self.stop()
            raise
        return self

    async def stop(self) -> None:
        """Gives calls in flight `drain_timeout` to finish, and ends every thread and process.

        It does nothing to an engine that is not running. One that has stopped can start again.
        One that nobody stops ends with the main thread. What other libraries share with the whole
        process stays: the idle threads of tokenizers, and the connection of huggingface_hub.
        """
        if thread := self._own_thread():
            await thread.stop()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def predict(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | None = None,
        label: str | None = None,
        outputs: Sequence[str] = (),
        timeout: float | None = None,
        routing_key: str | None = None,
        sequence_id: str | int | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> Outputs:
        """Runs the model, in one batch with other calls where that changes no answer.

        An array must have the input's own type, while Python's numbers are read as JSON's are.
        Both are copied before the call first waits. A picture's input also takes a list of files'
        bytes. Without `outputs`, all are computed. `timeout` is in seconds, and can only shorten
        `request_timeout`. Cancelling the call takes it out of the queue, or stops its run.

        Where traffic is split, calls with one `routing_key` get one version. A model with state
        needs a `sequence_id`. Raises a ServeError.
        """
        worker = self._worker()
        if not isinstance(inputs, Mapping):
            raise InvalidInput(f"the inputs are {type(inputs).__name__}; expected a dict, by name")
        if timeout is not None and not timeout > 0:
            raise DeadlineExceeded(f"the timeout is {timeout} seconds, which leaves no time")
        headers = _sequence_headers(sequence_id, sequence_start, sequence_end)
        if routing_key is not None:
            headers[ROUTING_KEY_HEADER] = routing_key.encode()
        body = pack(inputs, [outputs] if isinstance(outputs, str) else outputs)
        call = Prediction(worker, body, headers)
        call.model_name, call.model_version = _named(model, version, label)
        call.timeout_s = timeout
        return await call.outputs()

    async def metadata(
        self, model: str, *, version: int | None = None, label: str | None = None
    ) -> ModelMetadata:
        """Its inputs and outputs. A model on standby is loaded for it. Raises a ServeError."""
        named = _named(model, version, label)

        async def describe(service: Service) -> ModelMetadata:
            return metadata_of(await service.loaded_info(*named))

        return await ask(self._worker(), describe)

    async def models(self) -> list[str]:
        """The names of those that can answer now."""

        async def names(service: Service) -> list[str]:
            return list(service.model_names())

        return await ask(self._worker(), names)

    def asgi_app(self) -> AsgiApp:
        """Every REST route and the console, as in `app.mount("/ml", engine.asgi_app())`.

        It answers 503 while the engine is not running. Frameworks tell a mounted app nothing of
        their lifespan, but given straight to an ASGI server, it starts and stops the engine itself.
        """

        async def app(scope: Message, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":
                await self._follow_lifespan(receive, send)
            elif scope["type"] == "websocket":
                await send({"type": "websocket.close"})
            elif worker := self._worker_if_any():
                await worker.asgi.serve(scope, receive, send)
            else:
                await send_reply(scope, send, refusal(503, _NOT_RUNNING))

        return app

    async def _follow_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        is_ours = self._own_thread() is None
        try:
            if is_ours:
                await self.start()
        except StartupFailed as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        try:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            if is_ours:
                await self.stop()
        await send({"type": "lifespan.shutdown.complete"})

    def _own_thread(self) -> EngineThread | None:
        """A fork has a copy of the object, and no thread."""
        thread = self._thread
        return thread if thread and self._pid == os.getpid() and not thread.ended.done() else None

    def _worker_if_any(self) -> LocalWorker | None:
        return self._thread.worker if self._thread and self._pid == os.getpid() else None

    def _worker(self) -> LocalWorker:
        if worker := self._worker_if_any():
            return worker
        raise Unavailable(_NOT_RUNNING)


def _named(model: str, version: int | None, label: str | None) -> tuple[str, str]:
    """As a path names them. Raises InvalidInput."""
    if not (isinstance(model, str) and model):
        raise InvalidInput(f"the model is {quoted(str(model))}; expected its name")
    if label is None:
        if version is not None and parse_version(str(version)) is None:
            raise InvalidInput(f"the version {quoted(str(version))} is no number; is it a label?")
        return model, "" if version is None else str(version)
    if version is not None:
        raise InvalidInput("give a version or a label, and not both")
    if not re.fullmatch(LABEL_PATTERN, label):
        raise InvalidInput(f"{quoted(label)} cannot be a label, which is a word such as 'stable'")
    return model, label


def _sequence_headers(given: str | int | None, is_start: bool, is_end: bool) -> dict[bytes, bytes]:
    if given is None or not str(given).strip():
        if is_start or is_end:
            raise InvalidInput("sequence_start and sequence_end need a sequence_id")
        return {}
    return {
        sequences.ID_HEADER: str(given).encode(),
        sequences.START_HEADER: b"true" if is_start else b"false",
        sequences.END_HEADER: b"true" if is_end else b"false",
    }
