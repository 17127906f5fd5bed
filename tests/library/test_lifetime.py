"""Starting and stopping an engine, and what it leaves alone in the program around it."""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import psutil
import pytest

import onnxserve
from onnxserve import Engine, StartupFailed, TooLarge, Unavailable
from onnxserve.library.engine_settings import LACKED
from support import zoo
from support.folders import put_model, write
from support.pipelines import put_code
from support.programs import run
from support.traffic import WIDTH

PEAK = zoo.from_text("""g (int64[1] shape) => (float[1] y) {
    zeros = ConstantOfShape(shape)
    y = ReduceMax(zeros)
}""")
X = {"x": np.full((1, WIDTH), 1 / WIDTH, np.float32)}


async def until(condition):
    async with asyncio.timeout(90):
        while not await condition():
            await asyncio.sleep(0.02)


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, onnxserve; onnxserve.Server(demo=True); print(*sys.modules)"
    imported = set(run(sys.executable, "-c", code).split())
    assert "onnxserve" in imported
    assert imported.isdisjoint(["numpy", "pydantic", "onnxruntime", "asyncio"])
    assert all(hasattr(onnxserve, name) for name in onnxserve.__all__)


def test_nothing_is_changed_or_left_behind(models, tmp_path):
    program = Path(__file__).with_name("leaves_no_trace.py")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    assert run(sys.executable, "-W", "error", program, models, env=environment) == "clean\n"


@pytest.mark.parametrize("keyword", LACKED)
def test_what_an_engine_lacks_is_refused_by_name(keyword):
    with pytest.raises(TypeError, match=f"takes no {keyword}: "):
        Engine(demo=True, **{keyword: "1"})


def test_a_failed_start_says_why_and_may_be_tried_again(tmp_path, monkeypatch):
    def failure(engine):
        with pytest.raises(StartupFailed) as raised:
            asyncio.run(engine.start())
        return str(raised.value)

    async def names(engine):
        async with engine:
            with pytest.raises(RuntimeError, match="started already"):
                await engine.start()
            return await engine.models()

    assert "request_timeout is 'soon'" in failure(Engine(demo=True, request_timeout="soon"))
    put_code(tmp_path / "code", "def predict(inputs): ...")
    assert "allow_python" in failure(Engine(tmp_path / "code"))
    engine = Engine(tmp_path / "m.onnx")
    assert "does not exist" in failure(engine)
    write(tmp_path / "m.onnx", "no model")
    assert "cannot load model 'm'" in failure(engine)
    put_model(tmp_path / "m.onnx", 1)
    monkeypatch.setenv("ONNXSERVE_WORKERS", "3")  # It is for a server.
    assert asyncio.run(names(engine)) == ["m"]
    monkeypatch.setenv("ONNXSERVE_API_KEY", "")
    assert "ONNXSERVE_API_KEY is empty" in failure(engine)


@pytest.mark.parametrize("load", ["all", "on-demand"])
def test_it_follows_its_folder_wherever_the_program_goes(tmp_path, monkeypatch, load):
    put_model(tmp_path / "models/m/1/model.onnx", 1)
    monkeypatch.chdir(tmp_path)

    async def use():
        async def is_updated():
            answer = await engine.predict("m", X)
            assert answer["y"][0, 0] == pytest.approx(answer.version)
            return answer.version == 2

        async with Engine("models", poll_interval=0.05, load=load) as engine:
            assert not await is_updated()
            monkeypatch.chdir("/")
            put_model(tmp_path / "models/m/2/model.onnx", 2)
            await until(is_updated)

    asyncio.run(use())


def test_stopping_waits_for_calls_but_not_for_ever(tmp_path):
    async def stop_during(inputs, drain_timeout):
        async with Engine(zoo.write(tmp_path, "loop"), drain_timeout=drain_timeout) as engine:
            call = asyncio.create_task(engine.predict("loop", inputs))
            await asyncio.sleep(0)
        return await call

    assert asyncio.run(stop_during({"steps": [1000]}, 60))["total"].tolist() == [1000]
    with pytest.raises(Unavailable, match="stopped before"):
        asyncio.run(stop_during(zoo.ENDLESS, 0.1))


def test_a_program_ends_though_it_forgets_an_engine_in_the_middle_of_a_run(tmp_path):
    code = """
import asyncio, sys, numpy, onnxserve
loop = asyncio.new_event_loop()
engine = onnxserve.Engine(sys.argv[1], request_timeout=10**6, drain_timeout=10**6)
loop.run_until_complete(engine.start())
endless = loop.create_task(engine.predict("loop", {"steps": [2**62]}))
loop.run_until_complete(asyncio.wait([endless], timeout=0.2))
assert not endless.done()
"""
    command = sys.executable, "-c", code, zoo.write(tmp_path, "loop")
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr


def test_the_hubs_logger_keeps_the_programs_handlers(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no hub")

    for name in ("hf_hub_download", "list_repo_files"):
        monkeypatch.setattr(f"huggingface_hub.{name}", refuse)
    logger, handler = logging.getLogger("huggingface_hub"), logging.NullHandler()
    monkeypatch.setattr(logger, "handlers", [handler])
    with pytest.raises(StartupFailed, match="no hub"):
        asyncio.run(Engine("hf://org/model").start())
    assert logger.handlers == [handler]


def test_engines_and_the_programs_sessions_keep_their_own_limits(tmp_path):
    inputs, folder = {"shape": np.array([64 * 2**20 // 4])}, tmp_path / "models"
    path = zoo.save(PEAK, folder / "first.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")

    async def use():
        tight, roomy = (
            Engine(folder, max_run_memory=limit, poll_interval=0.05) for limit in ("16MiB", "1GiB")
        )

        async def have_both():
            return len(await tight.models()) == len(await roomy.models()) == 2

        async with roomy, tight:
            assert onnxruntime.InferenceSession(path, options).run(None, inputs) == [0]
            zoo.save(PEAK, folder / "later.onnx")
            await until(have_both)
            for name in ("first", "later"):
                assert (await roomy.predict(name, inputs))["y"] == 0
                with pytest.raises(TooLarge, match="max_run_memory"):
                    await tight.predict(name, inputs)

    asyncio.run(use())


def test_a_model_in_its_own_process_may_crash():
    async def use():
        before = set(psutil.Process().children())
        async with Engine(demo=True, placement="process") as engine:
            (child,) = set(psutil.Process().children()) - before
            child.kill()
            answer = await engine.predict("iris", {"measurements": [[5.1, 3.5, 1.4, 0.2]]})
            assert answer["species"].tolist() == ["setosa"]

    asyncio.run(use())


def test_a_shadow_gets_the_programs_calls_and_does_not_hold_up_the_stop(tmp_path):
    for version in (1, 2):
        put_model(tmp_path / f"m/{version}/model.onnx", version)
    write(tmp_path / "m/release.yaml", "traffic: {1: 100}\nshadow: 2")

    async def use():
        async def has_compared():
            assert (await engine.predict("m", X)).version == 1
            lines = (await client.get("http://localhost/metrics")).text.splitlines()
            return any(
                "differ" in each and float(each.split()[-1]) for each in lines if "{" in each
            )

        engine = Engine(tmp_path, request_timeout=10**6)
        before = set(psutil.Process().children())
        async with (
            engine,
            httpx.AsyncClient(transport=httpx.ASGITransport(engine.asgi_app())) as client,
        ):
            await until(has_compared)
            (shadow,) = set(psutil.Process().children()) - before
            shadow.suspend()  # So the next copies stay unanswered.
            for _ in range(10):
                assert (await engine.predict("m", X)).version == 1
                await asyncio.sleep(0.01)  # A copy leaves a moment after its reply.

    asyncio.run(use())


@pytest.mark.full
def test_a_users_program_is_checked_by_its_types(tmp_path):
    program = write(
        tmp_path / "program.py",
        """
import onnxserve
from fastapi import FastAPI
from typing import assert_type

async def main(app: FastAPI) -> None:
    with onnxserve.Server("m.onnx", http_port=0, api_key=["a"]) as server:
        assert_type(server.url, str)
    async with onnxserve.Engine("models", poll_interval=0.5) as engine:
        app.mount("/ml", engine.asgi_app())
        assert_type(await engine.predict("m", {"x": [[1]]}, label="new"), onnxserve.Outputs)
        assert_type((await engine.metadata("m")).inputs["x"], onnxserve.ValueMetadata)
        await engine.predict("m", {}, timeout="5")  # type: ignore[arg-type]
    onnxserve.Motor  # type: ignore[attr-defined]
""",
    )
    run(sys.executable, "-m", "mypy", "--strict", program, cwd=tmp_path)
