"""Which processes a GPU model gets, and what each of them is told."""

import pytest

from onnxserve.config.gpus import by_gpu
from onnxserve.config.model_config import ModelConfig, PoolConfig, Provider, SessionConfig
from onnxserve.supervisor.placement import Placer

CUDA, CPU = Provider("CUDAExecutionProvider"), Provider("CPUExecutionProvider")


def config(provider=CUDA, placement="auto", **pool):
    session = SessionConfig((provider, CPU))
    return ModelConfig(placement=placement, session=session, pool=PoolConfig(**pool))


@pytest.mark.parametrize(
    ("own", "gpu_count", "gpus"),
    [
        (config(), 3, [0, 1, 2]),
        (config(), 0, [0]),
        (config(sessions=2), 3, [0, 1]),
        (config(runs_on_every_gpu=1), 4, [0, 1, 2, 3]),
        (config(device_ids=(1, 2)), 3, [1, 2]),
        (config(Provider(CUDA.name, {"device_id": "2"})), 3, [2]),
        (config(placement="worker"), 3, []),
        (config(Provider("OpenVINOExecutionProvider")), 3, []),
    ],
)
def test_a_model_joins_the_process_of_each_of_its_gpus(own, gpu_count, gpus):
    placed = Placer(4, lambda: gpu_count).place("m", own, 2**30 if own.is_on_gpu else 1)
    assert placed.processes == {f"gpu {gpu}": gpu for gpu in gpus}


def test_a_model_that_has_crashed_shares_no_process():
    placer = Placer(1, lambda: 2)
    placer.note_crash(["guilty"], "CUDA error", is_of_load=False)
    guilty, other = (placer.place(name, config(), 1).processes for name in ("guilty", "other"))
    assert sorted(guilty.values()) == sorted(other.values()) == [0, 1]
    assert not guilty.keys() & other.keys()


@pytest.mark.parametrize(
    "pool", [{}, {"sessions": 4}, {"concurrency": 7}, {"runs_on_every_gpu": 3}]
)
def test_a_process_loads_just_the_share_that_it_is_handed(pool):
    for gpu, share in by_gpu(config(**pool), lambda: 3).items():
        assert by_gpu(share, lambda: 3) == {gpu: share}
        assert share.session.execution_providers[1] == CPU
