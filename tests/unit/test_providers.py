"""A provider that does not start."""

import onnxruntime
import pytest

from onnxserve.config.model_config import ModelConfig, Provider, SessionConfig
from onnxserve.core.errors import LoadFailed
from onnxserve.runtime.pool import PoolOpener
from onnxserve.schemas.model_file import read_outline
from support import zoo

CUDA, CPU = Provider("CUDAExecutionProvider"), Provider("CPUExecutionProvider")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_fails_the_load(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA.name, CPU.name])
    model = zoo.MODELS["scalar"].SerializeToString()
    config = ModelConfig(session=SessionConfig((CUDA,)))
    with pytest.raises(LoadFailed, match="CUDAExecutionProvider did not start"):
        PoolOpener(1).open(model, read_outline(model), config, lambda *_: None)
