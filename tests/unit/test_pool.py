"""Opening and closing sessions."""

import gc
import os

import numpy as np
import psutil
import pytest

from onnxserve.analysis.signature import read_signature
from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import LoadFailed
from onnxserve.runtime.pool import PoolOpener
from onnxserve.runtime.session import RunControl
from onnxserve.schemas.model_file import read_outline
from support import zoo
from support.reference import assert_same, run_directly
from support.server import wait_until


def opened(source, cpu_budget=1):
    outline = read_outline(source)
    pool = PoolOpener(cpu_budget).open(source, outline, ModelConfig(), lambda *_: None)
    session = pool.sessions[0]
    session.bind(read_signature(outline, session.inferred_outputs()))
    return pool, session


def test_a_session_opens_from_bytes():
    model, inputs = zoo.matmul(32), {"x": np.ones((2, 32), np.float32)}
    _, session = opened(model.SerializeToString())
    assert_same(session.run(inputs, ["y"], RunControl()), run_directly(model, inputs))


def test_bytes_cannot_reach_for_files_in_the_working_directory(tmp_path, monkeypatch):
    path = zoo.save(zoo.matmul(32), tmp_path / "m.onnx", save_as_external_data=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LoadFailed, match="cannot name external weights"):
        opened(path.read_bytes())


def test_closing_ends_the_sessions_threads_without_the_garbage_collector():
    def thread_ids():
        return {thread.id for thread in psutil.Process(os.getpid()).threads()}

    before = thread_ids()
    gc.disable()
    try:
        pool, _ = opened(zoo.matmul(512).SerializeToString(), cpu_budget=4)
        own = thread_ids() - before
        assert len(own) >= 3
        pool.close()
        wait_until(lambda: not own & thread_ids())
    finally:
        gc.enable()


def test_the_outline_leaves_the_weights_out():
    outline = read_outline(zoo.matmul(512).SerializeToString())
    assert outline.ByteSize() < 1000
    assert list(outline.graph.initializer[0].dims) == [512, 512]
