"""`ModelStreamInfer`: a stream's requests run at once, and each is answered when it is done."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

from onnxserve.core.endpoints import GrpcCall
from onnxserve.core.offload import run_sized
from onnxserve.schemas.generated import open_inference_pb2 as pb
from onnxserve.schemas.parsing import parse_message
from onnxserve.schemas.wire import field_header

# Gives the serialised ModelInferResponse for a request and its size in bytes.
Answer = Callable[[pb.ModelInferRequest, int], Awaitable[bytes]]

# Past this many unanswered requests the stream is not read, which holds the sender back.
_MAX_IN_FLIGHT = 128
_INFER_RESPONSE_FIELD = 2
# Serialised messages merge when they are joined, so this adds the parameter to any reply.
_FINAL_MARK = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()


async def stream_infer(
    answer: Answer, call: GrpcCall, payloads: AsyncIterator[bytes]
) -> AsyncGenerator[bytes, None]:
    ends_on_error = str(call.metadata.get("triton_grpc_error", "")).lower() == "true"
    free_places = asyncio.Semaphore(_MAX_IN_FLIGHT)
    pending: set[asyncio.Task[bytes]] = set()
    finished: asyncio.Queue[asyncio.Task[bytes]] = asyncio.Queue()

    def start(work: Awaitable[bytes]) -> asyncio.Task[bytes]:
        task = asyncio.ensure_future(work)
        pending.add(task)
        task.add_done_callback(finished.put_nowait)
        return task

    async def read_requests() -> bytes:
        async for payload in payloads:
            await free_places.acquire()
            start(_reply_to(payload, answer, call, ends_on_error))
        return b""

    reader = start(read_requests())
    try:
        while pending:
            task = await finished.get()
            pending.remove(task)
            reply = task.result()
            if task is not reader:
                yield reply
                free_places.release()
    finally:
        for task in pending:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Nobody is left to hear of it.


async def _reply_to(payload: bytes, answer: Answer, call: GrpcCall, ends_on_error: bool) -> bytes:
    request_id, failure = "", b""
    try:
        message = await run_sized(len(payload), parse_message, pb.ModelInferRequest, payload)
        request_id = message.id
        response = await answer(message, len(payload))
    except Exception as error:
        if ends_on_error:
            raise
        failure = pb.ModelStreamInferResponse(error_message=call.explain(error)).SerializeToString()
        response = pb.ModelInferResponse(id=request_id).SerializeToString()
    header = field_header(_INFER_RESPONSE_FIELD, len(response) + len(_FINAL_MARK))
    return b"".join([failure, header, response, _FINAL_MARK])
