"""A program's calls, on their way to an engine's loop and back."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from onnxserve.codecs.arrays.codec import ArrayCodec, ArrayReply
from onnxserve.core.errors import outcome_of, request_too_large
from onnxserve.flow.permit import Permit
from onnxserve.flow.request import Reply, Request
from onnxserve.library.engine_thread import LocalWorker
from onnxserve.library.results import Outputs, public_error
from onnxserve.routes.service import Service

Result = TypeVar("Result")

_CODEC = ArrayCodec(max_values=0)  # As with raw data, only the bytes are limited.


class Prediction(Request):
    """It is made and awaited on the program's loop. The rest happens on the engine's."""

    def __init__(self, worker: LocalWorker, body: bytes, headers: Mapping[bytes, bytes]) -> None:
        super().__init__(Permit(worker.wiring.budget), headers)
        self.codec, self.body = _CODEC, body
        self._worker = worker
        self._outputs: asyncio.Future[Outputs] | None = None

    async def outputs(self) -> Outputs:
        bridge, self._outputs = self._worker.bridge, asyncio.get_running_loop().create_future()
        bridge.expect(self._outputs, self.abandon)
        try:
            bridge.to_engine(self._submit)
            return await self._outputs
        except asyncio.CancelledError:
            bridge.to_engine(self.abandon)
            raise
        finally:
            bridge.forget(self._outputs)
            self._outputs = None  # Its error holds this frame, and so the body, in a cycle.

    def answer(self, reply: Reply) -> None:
        assert isinstance(reply, ArrayReply) and self.served_version is not None
        outputs = Outputs(reply.outputs)
        outputs.version = self.served_version
        self._end(outputs)

    def refuse(self, error: Exception) -> None:
        self._end(public_error(error))

    def abandon(self) -> None:
        super().abandon()
        self.permit.release()

    def _submit(self) -> None:
        wiring, max_bytes = self._worker.wiring, self._worker.settings.max_request_bytes
        if self.is_over:
            return
        try:
            if len(self.body) > max_bytes:
                raise request_too_large(max_bytes, "--max-request-bytes")
            self.permit.receive(len(self.body))
        except Exception as error:
            wiring.observer.refused[outcome_of(error)] += 1
            self.refuse(error)
        else:
            wiring.flow.submit(self)

    def _end(self, outcome: Outputs | Exception) -> None:
        self.permit.release()
        if outputs := self._outputs:
            self._worker.bridge.settle(outputs, outcome)


async def ask(worker: LocalWorker, question: Callable[[Service], Awaitable[Result]]) -> Result:
    """`question` runs on the engine's loop."""
    bridge, tasks = worker.bridge, list[asyncio.Task[None]]()
    answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

    async def find() -> None:
        try:
            bridge.settle(answer, await question(worker.wiring.service))
        except Exception as error:
            bridge.settle(answer, public_error(error))

    bridge.expect(answer, lambda: [task.cancel() for task in tasks])
    try:
        bridge.to_engine(lambda: tasks.append(asyncio.create_task(find())))
        return await answer
    finally:
        bridge.forget(answer)
