"""Threads in which encoded files become tensors. Decoders let go of the interpreter's lock."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from onnxserve.core.errors import deadline_passed
from onnxserve.flow.codec import Decoding
from onnxserve.flow.offload import run_in_thread
from onnxserve.flow.request import Request
from onnxserve.scheduling.admission import USABLE_SHARE, no_room
from onnxserve.scheduling.job import Deadline

# A photograph of about eight million pixels. Larger ones wait apart, so as not to hold these up.
_MODEST_BYTES = 64 * 2**20
_WEIGHT_OF_NEW_TIME = 0.2


class _Line:
    def __init__(self, thread_count: int) -> None:
        self.threads = ThreadPoolExecutor(thread_count, "decoder")
        self.turns, self.thread_count = asyncio.Semaphore(thread_count), thread_count
        self.backlog_bytes, self.byte_ns = 0, 0.0

    def timed(self, decoding: Decoding, peak_bytes: int, check_wanted: Callable[[], None]) -> None:
        began_ns = time.monotonic_ns()
        decoding.decode(check_wanted)
        byte_ns = (time.monotonic_ns() - began_ns) / peak_bytes
        self.byte_ns += (byte_ns - self.byte_ns) * (_WEIGHT_OF_NEW_TIME if self.byte_ns else 1)


class Decoders:
    """For the event loop only."""

    def __init__(self, cpu_budget: int) -> None:
        self._modest, self._large = _Line(cpu_budget), _Line(max(cpu_budget // 2, 1))

    def close(self) -> None:
        """Blocks until the files that are being decoded are done."""
        for line in (self._modest, self._large):
            line.threads.shutdown(cancel_futures=True)

    async def run(
        self,
        decoding: Decoding,
        request: Request,
        deadline: Deadline,
        check_room: Callable[[Deadline], None],
    ) -> None:
        """The permit holds the decoded pixels while they exist, and then the tensors."""

        def check_wanted() -> None:
            if request.is_over or time.monotonic_ns() > deadline.at_ns:
                raise deadline_passed(deadline.timeout_s)

        body_bytes, permit = len(request.body), request.permit
        peak_bytes = await run_in_thread(body_bytes, decoding.measure)
        permit.require_within_limit(body_bytes + peak_bytes, "decoding the request")
        line = self._modest if peak_bytes <= _MODEST_BYTES else self._large
        wait_ns = line.backlog_bytes * line.byte_ns / line.thread_count
        if wait_ns > max(deadline.at_ns - time.monotonic_ns(), 0) * USABLE_SHARE:
            raise no_room("", deadline.timeout_s)
        line.backlog_bytes += peak_bytes
        try:
            async with line.turns:
                check_wanted()
                check_room(deadline)  # No time goes into decoding what would be refused.
                permit.receive(body_bytes + peak_bytes)
                await asyncio.get_running_loop().run_in_executor(
                    line.threads, line.timed, decoding, peak_bytes, check_wanted
                )
        finally:
            line.backlog_bytes -= peak_bytes
        permit.hold(body_bytes + decoding.tensor_bytes)
