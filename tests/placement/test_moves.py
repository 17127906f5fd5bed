"""What a worker does at the moment of a move. No process is started."""

import asyncio

from onnxserve.config.model_config import ModelConfig
from onnxserve.control import messages as control
from onnxserve.models.remote_models import description_of
from support.engines import serving
from support.text_models import put_text_model

APART = control.Placement("crashed", "it has ended a process", {"model 1": None})


def test_a_worker_serves_a_moved_model_without_a_gap(tmp_path):
    path, config = put_text_model(tmp_path) / "onnx/model.onnx", ModelConfig()

    async def move():
        async with serving(path, config) as engine:
            former = engine.reconciler.loaded[1]
            build = control.Build(2, "only", 1, path, config, APART, moved_from=1)
            status = control.VersionStatus("only", 1, control.State.READY)
            entries = {"only": control.Entry((build,), (), (status,))}
            engine.want(control.Changes(entries, True, {2: (description_of(former),)}))
            (moved,) = engine.reconciler.loaded.values()
            assert moved.info.placement == APART
            assert moved.info.task is former.info.task

    asyncio.run(move())
