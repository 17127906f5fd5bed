"""A request's body as it arrives. Little is buffered until a route asks for it."""

import asyncio
from collections.abc import AsyncIterator, Callable

from onnxserve.core.errors import TooLarge

# What may pile up before the connection stops reading.
_UNASKED_BYTES = 256 * 1024
# Kept apart, the pieces of a body sent in tiny chunks would take many times its size.
_JOINED_CHUNK_BYTES = 1024


class IncomingBody:
    __slots__ = (
        "_allowance_bytes",
        "_arrival",
        "_buffered_bytes",
        "_chunks",
        "_declared_bytes",
        "_on_demand",
        "is_complete",
    )

    def __init__(self, declared_bytes: int, on_demand: Callable[[], None]) -> None:
        """`on_demand` is called each time that a reader is about to wait for more."""
        self.is_complete = False
        self._declared_bytes = declared_bytes
        self._on_demand = on_demand
        self._chunks: list[bytes] = []
        self._buffered_bytes = 0
        self._allowance_bytes = _UNASKED_BYTES
        self._arrival: asyncio.Future[None] | None = None

    @property
    def is_full(self) -> bool:
        return self._buffered_bytes > self._allowance_bytes and not self.is_complete

    def add(self, chunk: bytes) -> None:
        self._buffered_bytes += len(chunk)
        if self._chunks and len(self._chunks[-1]) + len(chunk) < _JOINED_CHUNK_BYTES:
            self._chunks[-1] += chunk
        else:
            self._chunks.append(chunk)
        if self._buffered_bytes > self._allowance_bytes:
            self._wake()

    def finish(self) -> None:
        self.is_complete = True
        self._wake()

    async def read(self, max_bytes: int, flag: str) -> bytes:
        """The whole body. `flag` is the setting that a refusal names."""
        self._allowance_bytes = max_bytes
        while self._declared_bytes <= max_bytes >= self._buffered_bytes:
            if self.is_complete:
                return self._take()
            await self._wait()
        raise too_large(max_bytes, flag)

    async def stream(self, max_bytes: int, flag: str) -> AsyncIterator[bytes]:
        """The body in pieces. The sender is held back while the reader is busy."""
        taken_bytes = 0
        while self._declared_bytes <= max_bytes >= taken_bytes + self._buffered_bytes:
            if self._chunks:
                taken_bytes += self._buffered_bytes
                yield self._take()
            elif self.is_complete:
                return
            else:
                await self._wait()
        raise too_large(max_bytes, flag)

    def _take(self) -> bytes:
        chunks, self._chunks, self._buffered_bytes = self._chunks, [], 0
        return b"".join(chunks)

    async def _wait(self) -> None:
        self._arrival = asyncio.get_running_loop().create_future()
        self._on_demand()
        await self._arrival

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)


def too_large(max_bytes: int, flag: str) -> TooLarge:
    return TooLarge(f"the request is over the limit of {max_bytes} bytes ({flag})")
