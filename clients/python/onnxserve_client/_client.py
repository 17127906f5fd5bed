"""The two clients. They differ only in how they wait."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxserve_client import _calls
from onnxserve_client._attempts import Attempts
from onnxserve_client._calls import Call, T
from onnxserve_client._endpoint import Tls, parse_endpoint
from onnxserve_client._errors import Unavailable
from onnxserve_client._grpc import AsyncGrpcTransport, GrpcTransport
from onnxserve_client._metadata import ModelMetadata
from onnxserve_client._rest import AsyncRestTransport, RestTransport
from onnxserve_client._sequence import SequenceStep
from onnxserve_client._task_inputs import TaskInput
from onnxserve_client._values import Input

_Transport = TypeVar("_Transport")


class _BaseClient(Generic[_Transport]):
    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        timeout_s: float = 60,
        retries: int = 4,
    ) -> None:
        """`url`'s scheme is http, https, grpc or grpcs. Nothing connects until the first call.

        `timeout_s` covers a whole call, with up to `retries` more attempts if the server is busy.
        """
        self._endpoint = parse_endpoint(url, api_key, tls)
        self._is_grpc = self._endpoint.is_grpc
        self._timeout_s = timeout_s
        self._retries = retries
        self._transport = self._open_transport()

    def _open_transport(self) -> _Transport:
        raise NotImplementedError

    def _attempts(self, timeout_s: float | None) -> Attempts:
        return Attempts(self._timeout_s if timeout_s is None else timeout_s, self._retries)


class Client(_BaseClient[GrpcTransport | RestTransport]):
    """Threads may share one. A failed call raises a `CallError`."""

    def predict(
        self,
        model: str,
        inputs: Mapping[str, Input],
        *,
        outputs: Iterable[str] = (),
        sequence: SequenceStep | None = None,
        version: int | str | None = None,
        routing_key: str | None = None,
        timeout_s: float | None = None,
    ) -> dict[str, Any]:
        """The named outputs, or all. A tensor is an array, a sequence a list, a map a dict."""
        call = _calls.predict(self._is_grpc, model, inputs, outputs, version, sequence)
        return self._run(call.routed_by(routing_key), timeout_s)

    def metadata(
        self, model: str, *, version: int | str | None = None, timeout_s: float | None = None
    ) -> ModelMetadata:
        """The model's inputs, outputs and properties."""
        return self._run(_calls.metadata(self._is_grpc, model, version), timeout_s)

    def embed(
        self,
        model: str,
        texts: Iterable[str],
        *,
        truncate: bool | None = None,
        version: int | str | None = None,
        routing_key: str | None = None,
        timeout_s: float | None = None,
    ) -> NDArray[np.float32]:
        """One row for each text. Over REST only."""
        call = _calls.embed(self._is_grpc, model, texts, truncate, version)
        return self._run(call.routed_by(routing_key), timeout_s)

    def run_task(
        self,
        model: str,
        inputs: TaskInput,
        *,
        version: int | str | None = None,
        routing_key: str | None = None,
        timeout_s: float | None = None,
        **parameters: Any,
    ) -> Any:
        """The model's labels, entities, boxes or vector; for a list, a list of them. REST only.

        A `str` is always text. A picture is bytes, a `Path` or an open file. `parameters` are the
        task's, such as `top_k`.
        """
        call = _calls.task(self._is_grpc, model, inputs, parameters, version)
        return self._run(call.routed_by(routing_key), timeout_s)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_transport(self) -> GrpcTransport | RestTransport:
        return GrpcTransport(self._endpoint) if self._is_grpc else RestTransport(self._endpoint)

    def _run(self, call: Call[T], timeout_s: float | None) -> T:
        attempts = self._attempts(timeout_s)
        while True:
            try:
                return call.result(self._transport.send(call, attempts))
            except Unavailable as refusal:
                time.sleep(attempts.pause_after(refusal, call.is_repeatable))


class AsyncClient(_BaseClient[AsyncGrpcTransport | AsyncRestTransport]):
    """`Client` for asyncio, for use on one loop. Cancelling a call stops its run on the server."""

    async def predict(
        self,
        model: str,
        inputs: Mapping[str, Input],
        *,
        outputs: Iterable[str] = (),
        sequence: SequenceStep | None = None,
        version: int | str | None = None,
        routing_key: str | None = None,
        timeout_s: float | None = None,
    ) -> dict[str, Any]:
        """See `Client.predict`."""
        call = _calls.predict(self._is_grpc, model, inputs, outputs, version, sequence)
        return await self._run(call.routed_by(routing_key), timeout_s)

    async def metadata(
        self, model: str, *, version: int | str | None = None, timeout_s: float | None = None
    ) -> ModelMetadata:
        """See `Client.metadata`."""
        return await self._run(_calls.metadata(self._is_grpc, model, version), timeout_s)

    async def embed(
        self,
        model: str,
        texts: Iterable[str],
        *,
        truncate: bool | None = None,
        version: int | str | None = None,
        routing_key: str | None = None,
        timeout_s: float | None = None,
    ) -> NDArray[np.float32]:
        """See `Client.embed`."""
        call = _calls.embed(self._is_grpc, model, texts, truncate, version)
        return await self._run(call.routed_by(routing_key), timeout_s)

    async def run_task(
        self,
        model: str,
        inputs: TaskInput,
        *,
        version: int | str | None = None,
        routing_key: str | None = None,
        timeout_s: float | None = None,
        **parameters: Any,
    ) -> Any:
        """See `Client.run_task`. Files are read off the loop."""
        arguments = (self._is_grpc, model, inputs, parameters, version)
        call = await asyncio.to_thread(_calls.task, *arguments)
        return await self._run(call.routed_by(routing_key), timeout_s)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open_transport(self) -> AsyncGrpcTransport | AsyncRestTransport:
        endpoint = self._endpoint
        return AsyncGrpcTransport(endpoint) if self._is_grpc else AsyncRestTransport(endpoint)

    async def _run(self, call: Call[T], timeout_s: float | None) -> T:
        attempts = self._attempts(timeout_s)
        while True:
            try:
                return call.result(await self._transport.send(call, attempts))
            except Unavailable as refusal:
                await asyncio.sleep(attempts.pause_after(refusal, call.is_repeatable))
