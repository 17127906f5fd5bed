"""`ModelStreamInfer`: a stream's requests run at once, and each is answered when it is done.

Those of one sequence run in order, which the flow sees to.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from onnxserve.core.errors import InvalidInput, Unavailable, outcome_of, quoted
from onnxserve.core.sequences import END_HEADER, NUMBER_HEADER, START_HEADER
from onnxserve.flow.codec import Codec
from onnxserve.flow.flow import Flow
from onnxserve.flow.permit import FREE_BYTES, Budget, Permit
from onnxserve.flow.request import Origin, Reply, Request
from onnxserve.schemas.generated import open_inference_pb2 as pb
from onnxserve.schemas.wire import field_header
from onnxserve.telemetry.observer import Observer
from onnxserve.transports.endpoints import GrpcCall, new_request_id
from onnxserve.transports.statuses import refusal_for

# Past these, counting requests and the replies that they are likely to get until those are sent,
# the stream is not read, which holds the sender back.
_MAX_IN_FLIGHT = 128
_MAX_IN_FLIGHT_BYTES = 16 * 2**20
_FIRST_GUESS_OF_REPLY_BYTES = 2**20
_INFER_RESPONSE_FIELD = 2
# Serialised messages merge when they are joined, so this adds the parameter to any reply.
_FINAL_MARK = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()


class _Message(Request):
    on_end: Callable[["_Message", bytes | Exception], None]
    size_bytes: int
    call: GrpcCall

    def origin(self) -> Origin:
        return self.call.origin()

    def answer(self, reply: Reply) -> None:
        self.on_end(self, reply.body)

    def refuse(self, error: Exception) -> None:
        self.on_end(self, error)


@dataclass(frozen=True, slots=True)
class InferStreams:
    codec: Codec
    flow: Flow
    budget: Budget
    observer: Observer
    closing: asyncio.Event

    def serve(self, call: GrpcCall, payloads: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
        if not call.headers.keys().isdisjoint((START_HEADER, END_HEADER, NUMBER_HEADER)):
            raise InvalidInput(
                "a stream's metadata holds for all its requests, so a sequence's start, end and "
                "step belong in each request's parameters"
            )
        return _Stream(self, call).replies(payloads)


class _Stream:
    def __init__(self, streams: InferStreams, call: GrpcCall) -> None:
        self._streams = streams
        self._call = call
        self._in_flight: set[_Message] = set()
        self._request_bytes = 0
        self._reply_bytes = _FIRST_GUESS_OF_REPLY_BYTES
        self._ended: deque[tuple[_Message, bytes | Exception]] = deque()
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_read_all = False

    async def replies(self, payloads: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
        """When the server closes, it answers the requests that it has read, and then ends."""
        reader = asyncio.ensure_future(self._read(payloads))
        reader.add_done_callback(self._end_reading)
        closer = asyncio.ensure_future(self._streams.closing.wait())
        closer.add_done_callback(lambda _: reader.cancel())
        self._call.offer_request = self._submit_if_room
        try:
            while self._in_flight or not reader.done():
                await self._has_news.wait()
                self._has_news.clear()
                while self._ended:
                    message, outcome = self._ended.popleft()
                    yield self._framed(message, outcome)
                    self._release(message)
            if reader.cancelled():
                raise Unavailable("the server is shutting down; open a new stream")
            reader.result()
        finally:
            self._call.offer_request = self._call.offer_reply = None
            closer.cancel()
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # Nobody is left to hear of it.
            self._ended.clear()
            while self._in_flight:
                (message := self._in_flight.pop()).abandon()
                message.permit.release()

    async def _read(self, payloads: AsyncIterator[bytes]) -> None:
        async for payload in payloads:
            self._submit(payload)
            while self._is_full(len(self._in_flight), self._request_bytes):
                self._has_room.clear()
                await self._has_room.wait()

    def _end_reading(self, _: object) -> None:
        self._has_read_all = True
        self._has_news.set()

    def _submit_if_room(self, payload: bytes) -> bool:
        """The request that fills the stream is left to `_read`, which can then wait."""
        if self._is_full(len(self._in_flight) + 1, self._request_bytes + len(payload)):
            return False
        self._submit(payload)
        return True

    def _is_full(self, count: int, request_bytes: int) -> bool:
        held_bytes = request_bytes + count * self._reply_bytes
        return count >= _MAX_IN_FLIGHT or held_bytes > _MAX_IN_FLIGHT_BYTES

    def _submit(self, payload: bytes) -> None:
        streams, call, size_bytes = self._streams, self._call, len(payload)
        message = _Message(Permit(streams.budget), call.headers)
        message.codec, message.body, message.watch = streams.codec, payload, call.watch
        message.id, message.size_bytes, message.on_end = "", size_bytes, self._end
        message.call = call
        self._in_flight.add(message)
        self._request_bytes += size_bytes
        try:
            if size_bytes > FREE_BYTES:
                message.permit.receive(size_bytes)
        except Unavailable as error:
            streams.observer.refused[outcome_of(error)] += 1
            message.refuse(error)
        else:
            streams.flow.submit(message)

    def _end(self, message: _Message, outcome: bytes | Exception) -> None:
        if isinstance(outcome, bytes):  # The guess rises at once, and falls by halves.
            self._reply_bytes = max(len(outcome), self._reply_bytes // 2)
            offer = None if self._ended or len(outcome) > FREE_BYTES else self._call.offer_reply
            if offer and offer(self._framed(message, outcome)):
                self._release(message)
                if self._has_read_all:
                    self._has_news.set()
                return
        self._ended.append((message, outcome))
        self._has_news.set()

    def _release(self, message: _Message) -> None:
        """Once its reply has been handed over."""
        if message.permit.held_bytes:
            message.permit.release()
        self._in_flight.remove(message)
        self._request_bytes -= message.size_bytes
        self._has_room.set()

    def _framed(self, message: _Message, response: bytes | Exception) -> bytes:
        failure = b""
        if isinstance(response, Exception):
            if self._call.headers.get(b"triton_grpc_error", b"").lower() == b"true":
                raise response
            # tritonclient shows its callers only the text of an error.
            text = refusal_for(response, new_request_id()).message
            text += f" [request id: {quoted(message.id)}]" if message.id else ""
            failure = pb.ModelStreamInferResponse(error_message=text).SerializeToString()
            version = str(message.served_version or "")
            failed = pb.ModelInferResponse(id=message.id, model_version=version)
            response = failed.SerializeToString()
        header = field_header(_INFER_RESPONSE_FIELD, len(response) + len(_FINAL_MARK))
        return b"".join([failure, header, response, _FINAL_MARK])
