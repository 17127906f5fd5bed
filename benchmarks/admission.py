"""Costly requests that are within every limit: how they end, and what they do to others.

Each case has a new server. --seconds is how long it waits for the answers.
"""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import statistics
import string
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import grpc
import numpy as np
import uvloop

import bystander
import calls
import connections
import harness
import messages
import workloads
import works
from calls import Call
from connections import OK
from harness import Running
from load import Outcome

UNANSWERED = "unanswered"
_UNREAD_S = 4
_HEADINGS = (
    "Case|Statuses|Slowest refusal, s|Worker's peak, MiB|Replaced|Another model's longest wait, s"
)

Send = Callable[[Running, Sequence[Call], float], Awaitable[list[Outcome]]]


async def at_once(server: Running, sent: Sequence[Call], seconds: float) -> list[Outcome]:
    async def outcome(call: Call) -> Outcome:
        try:
            status, reply = await asyncio.wait_for(pool.send(call), seconds)
        except TimeoutError:
            status, reply = UNANSWERED, b""
        return Outcome(call, status, reply, 0, time.monotonic() - started)

    started = time.monotonic()
    with contextlib.closing(connections.Pool(server)) as pool:
        return await asyncio.gather(*map(outcome, sent))


async def in_turn(server: Running, sent: Sequence[Call], seconds: float) -> list[Outcome]:
    return [(await at_once(server, [call], seconds))[0] for call in sent]


async def on_unread_stream(server: Running, sent: Sequence[Call], seconds: float) -> list[Outcome]:
    """It reads after some seconds, to learn how each ended. Their times count from then."""
    unanswered = {messages.ModelInferRequest.FromString(each.body).id: each for each in sent}
    outcomes, ending = [], "ended"
    # Without this, the client's library would take replies in ahead of its reader.
    options = [*calls.GRPC_OPTIONS, ("grpc.http2.bdp_probe", 0)]
    async with grpc.aio.insecure_channel(server.grpc_address, options) as channel:
        method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        stream = method((each.body for each in sent), timeout=_UNREAD_S + seconds)
        await asyncio.sleep(_UNREAD_S)
        started = time.monotonic()
        try:
            async for raw in stream:
                message = messages.ModelStreamInferResponse.FromString(raw)
                call, reply = unanswered.pop(message.infer_response.id), message.infer_response
                status = message.error_message[:40] or OK
                # A gigabyte of replies is too much to keep.
                if len(unanswered) % 16:
                    call, reply = dataclasses.replace(call, expected=None), type(reply)()
                waited_s = time.monotonic() - started
                outcomes.append(Outcome(call, status, reply.SerializeToString(), 0, waited_s))
        except grpc.aio.AioRpcError as error:
            ending = error.code().name
    waited_s = time.monotonic() - started
    return outcomes + [Outcome(call, ending, b"", 0, waited_s) for call in unanswered.values()]


class Case(NamedTuple):
    title: str
    model: str
    sent: Sequence[Call]
    flags: Sequence[str] = ()
    send: Send = at_once
    before: Sequence[Call] = ()  # One after another, and each must succeed.
    quiet_s: float = 0  # After those.


def floats_with_null(count: int) -> Case:
    x = np.full((7000, 1000), 0.5, np.float32)
    x[-1, -1] = np.nan
    (call,) = works.prepared("sums", calls.v2_json, [{"x": x}])
    call = dataclasses.replace(call, body=call.body.replace(b", ", b",").replace(b"NaN", b"null"))
    title = f"{count} of {len(call.body) / 2**20:.0f} MiB of JSON: 7 million floats with one null"
    return Case(title, "sums", [call] * count, ["--max-worker-memory=1843MiB"])


def _rerank(query: str, documents: Sequence[str]) -> Call:
    scores = workloads.scores(works.session("reranker"), query, documents)
    return calls.rerank("reranker", query, documents).expecting([scores])


def reranks(count: int) -> Case:
    words = np.random.default_rng(0).choice(list(string.ascii_lowercase), 2548).tolist()
    call = _rerank(" ".join(words[:500]), words[500:])
    title = f"{count} reranks of {len(call.body) / 1000:.0f} KB: 500 words, 2,048 documents"
    return Case(title, "reranker", [call] * count, ["--max-worker-memory=1000MiB"])


def unread_stream() -> Case:
    sent = [
        calls.v2_grpc("repeater", {"x": x}, str(index)).expecting([np.broadcast_to(x, (1, 2**21))])
        for index, x in enumerate(np.arange(128, dtype=np.float32).reshape(-1, 1, 1))
    ]
    title = "A stream of 128 requests whose 8 MiB replies are not read"
    return Case(title, "repeater", sent, ["--max-worker-memory=1000MiB"], on_unread_stream)


def lists_of_texts() -> Case:
    (call,) = works.prepared("embedder", calls.embeddings, [workloads.sentences(32)])
    with works.started(works.OURS, workloads.models("embedder")) as server:
        alone = uvloop.run(in_turn(server, [call] * 5, 60))
    timeout_s = 27 * statistics.median(each.latency_s for each in alone)
    title = f"82 lists of 32 texts, of which 27 fit into the timeout of {timeout_s:.1f} s"
    return Case(
        title, "embedder", [call] * 82, [f"--request-timeout={timeout_s:.3f}"], before=[call]
    )


def _half_second_run(timeout_s: float = 0) -> Call:
    sample = workloads.minilm_inputs(64, rows=4)
    works.session("minilm").run(None, sample)
    began_s = time.process_time()
    works.session("minilm").run(None, sample)
    inputs = workloads.minilm_inputs(64, rows=round(4 * 0.5 / (time.process_time() - began_s)))
    make_call = functools.partial(calls.v2_binary, timeout_s=timeout_s)
    return works.prepared("minilm", make_call, [inputs])[0]


def light_after_heavy() -> Case:
    light = [workloads.minilm_inputs(8, seed) for seed in range(32)]
    sent = works.prepared("minilm", functools.partial(calls.v2_binary, timeout_s=1), light)
    title = "32 light requests with a 1 s timeout, 3 s after eight runs of 0.5 s"
    return Case(title, "minilm", sent, before=[_half_second_run()] * 8, quiet_s=3)


def hopeless_runs() -> Case:
    title = "Eight runs of 0.5 s in turn, each with a timeout of 0.2 s"
    return Case(title, "minilm", [_half_second_run(0.2)] * 8, send=in_turn)


def largest_tensor(dialect: str, make_call: calls.MakeCall, rows: int) -> Case:
    x = np.random.default_rng(0).integers(0, 1000, (rows, 1000)).astype(np.float32) / 4
    sent = works.prepared("sums", make_call, [{"x": x}])
    return Case(f"{len(sent[0].body) / 2**20:.0f} MiB of {dialect}", "sums", sent)


def largest_rows() -> Case:
    sent = works.prepared("table", calls.plain_json, [workloads.table_inputs(0, 250_000)])
    return Case(f"{len(sent[0].body) / 2**20:.0f} MiB of rows by name", "table", sent)


def largest_texts() -> Case:
    call = _rerank("town", [workloads.sentence(400, seed)[:1940] for seed in range(2048)])
    return Case("A rerank of 4 million characters", "reranker", [call])


def largest_reply() -> Case:
    x = np.arange(32, dtype=np.float32).reshape(-1, 1)
    sent = works.prepared("repeater", calls.v2_binary, [{"x": x}])
    return Case("A binary reply of 256 MiB", "repeater", sent)


def largest_json_reply() -> Case:
    """Its status alone is checked: reading it would take gigabytes."""
    call = calls.v2_json("repeater", {"x": np.ones((32, 1), np.float32)})
    return Case("A JSON reply of 67 million floats", "repeater", [call])


CASES: dict[str, Callable[[], Case]] = {
    "json": functools.partial(floats_with_null, 8),
    "json-one": functools.partial(floats_with_null, 1),
    "reranks": functools.partial(reranks, 120),
    "reranks-48": functools.partial(reranks, 48),
    "stream": unread_stream,
    "lists": lists_of_texts,
    "estimates": light_after_heavy,
    "timeouts": hopeless_runs,
    "largest-json": functools.partial(largest_tensor, "V2 JSON", calls.v2_json, 7990),
    "largest-binary": functools.partial(largest_tensor, "V2 binary", calls.v2_binary, 16_700),
    "largest-grpc": functools.partial(largest_tensor, "V2 gRPC", calls.v2_grpc, 16_700),
    "largest-rows": largest_rows,
    "largest-texts": largest_texts,
    "largest-reply": largest_reply,
    "largest-json-reply": largest_json_reply,
}


def run(case: Case, seconds: float) -> None:
    outcomes: list[Outcome] = []

    # Python 3.11's runner takes the repr of its task's result, which for large replies is minutes.
    async def send() -> None:
        outcomes.extend(await case.send(server, case.sent, seconds))

    models = workloads.models(case.model, bystander.MODEL)
    # Work that is left when it stops waiting has no caller.
    with harness.onnxserve(*harness.sources(models), *case.flags, "--drain-timeout=1") as server:
        for call in case.before:
            call.check(call.send(server))
        time.sleep(case.quiet_s)
        with bystander.watching(server) as seen:
            uvloop.run(send())
    for each in outcomes:
        if each.status == OK:
            each.call.check(each.reply)
    refused_s = [each.latency_s for each in outcomes if each.status not in (OK, UNANSWERED)]
    cells = (
        case.title,
        str(dict(collections.Counter(each.status for each in outcomes))),
        f"{max(refused_s):.2f}" if refused_s else "none",
        f"{seen.peak_bytes / 2**20:,.0f}",
        "yes" if seen.is_replaced else "no",
        f"{seen.longest_wait_s:.3f}" + f"; {seen.failed_calls} failed" * bool(seen.failed_calls),
    )
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    arguments = harness.parser(__doc__, CASES, rounds=1, seconds=65).parse_args()
    harness.require_machine()
    print(f"| {_HEADINGS.replace('|', ' | ')} |\n{'|---' * len(_HEADINGS.split('|'))}|")
    for name in arguments.only:
        case = CASES[name]()
        for _ in range(arguments.rounds):
            run(case, arguments.seconds)
