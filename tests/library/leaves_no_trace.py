"""A program that uses an engine and a server in every way, and looks at itself before and after."""

import asyncio
import contextlib
import gc
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import httpx
import numpy as np
import psutil
import uvloop

import onnxserve

# A white picture of one pixel.
GIF = b"GIF89a\1\0\1\0\x80\0\0\xff\xff\xff\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def settings():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "loggers": [
            (each.name, each.level, each.handlers[:])
            for each in loggers
            if isinstance(each, logging.Logger)
            and (each.level or any(type(it) is not logging.NullHandler for it in each.handlers))
        ],
        # Importing ruamel.yaml adds two, for its own classes.
        "warnings": [each for each in warnings.filters if "ruamel" not in each[2].__module__],
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "switching": sys.getswitchinterval(),
        "policy": asyncio.get_event_loop_policy(),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "environment": dict(os.environ),
        "random": random.getstate(),
    }


def holdings():
    cache = Path(os.environ["ONNXSERVE_CACHE_DIR"])
    return {
        "threads": threading.enumerate(),
        "processes": psutil.Process().children(recursive=True),
        "descriptors": psutil.Process().num_fds(),
        "tasks": asyncio.all_tasks(),
        "folders": [*Path(tempfile.gettempdir()).iterdir(), *cache.glob(".*")],
    }


def require_same(before, after):
    changed = {key: (before[key], after[key]) for key in before if before[key] != after[key]}
    assert not changed, changed


async def use(engine):
    await engine.predict("wide", {"x": np.ones((2000, 512), np.float32)})
    await engine.predict("means", {"pixels": [GIF]})
    await engine.predict("code", {"x": [[1, 2, 3]]})
    async with httpx.AsyncClient(transport=httpx.ASGITransport(engine.asgi_app())) as client:
        reply = await client.post("http://localhost/models/moods", json={"inputs": "a b"})
        reply.raise_for_status()
        body = {"instances": [[1] * 512] * 200}
        reply = await client.post("http://localhost/v1/models/wide:predict", json=body)
        reply.raise_for_status()
        (await client.get("http://localhost/metrics")).raise_for_status()


async def main(models):
    settings_before, holdings_before = settings(), holdings()
    sources = [models / name for name in ("wide.onnx", "double.onnx", "means", "moods", "code")]
    async with onnxserve.Engine(*sources, allow_python=True) as engine:
        await use(engine)
        require_same(settings_before, settings())
    require_same(holdings_before, holdings())
    # Threads that Python does not know of, such as those of sessions.
    native_count = psutil.Process().num_threads()
    with contextlib.suppress(onnxserve.StartupFailed):
        await onnxserve.Engine(models / "wide.onnx", models / "code").start()
    for delay_s in (0, 0.02, 0.15):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(onnxserve.Engine(models, placement="process").start(), delay_s)
    async with onnxserve.Engine(models / "wide.onnx") as engine:
        kept = await engine.predict("wide", {"x": np.ones((1, 512), np.float32)})
    with onnxserve.Server(demo=True, http_port=0, grpc_port=0):
        require_same(settings_before, settings())
    require_same(holdings_before, holdings())
    require_same(settings_before, settings())
    deadline = time.monotonic() + 10
    while psutil.Process().num_threads() > native_count:
        assert time.monotonic() < deadline and kept
    print("clean")


asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())  # It has no watcher of child processes.
asyncio.run(main(Path(sys.argv[1])))
