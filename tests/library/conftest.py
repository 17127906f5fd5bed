import asyncio

import pytest

import onnxserve
from support import zoo
from support.colour_models import put_task_models
from support.folders import put_model, write
from support.pipelines import put_chain, put_code, scaling
from support.sequences import put_total

ZOO = (
    *("arithmetic", "scalar", "loop", "filled", "sequence", "optional", "vectorizer", "zipmap"),
    *("echo_string", "echo_int8", "echo_float", "echo_bool", "echo_bfloat16", "column_sums"),
)
CODE = """
async def predict(inputs, models):
    if inputs["x"][0, 0] < 0:
        raise ValueError("negative")
    return {"y": (await models["double"]({"x": inputs["x"]}))["y"] + 1}
"""


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = put_task_models(tmp_path_factory.mktemp("models"))
    for name in ZOO:
        zoo.write(folder, name)
    write(folder / "arithmetic.yaml", "batching: safe")  # `auto` sizes batches by its timings.
    write(folder / "double.onnx", scaling(2))
    write(folder / "named/model.onnx", scaling(2))
    write(folder / "named/config.yaml", "features: [a, b, c]")
    put_chain(folder / "twice", "double", "double")
    put_code(folder / "code", CODE)
    put_total(folder / "total")
    for version in (1, 2, 3):
        put_model(folder / f"released/{version}/model.onnx", version)
    write(folder / "released/release.yaml", "version_labels: {old: 1, new: 3}\ntraffic: {2: 100}")
    zoo.save(zoo.matmul(512), folder / "wide.onnx")
    return folder


@pytest.fixture(scope="module")
def engine(models, own_cache):
    """Started on one event loop, and called from many."""
    shared = onnxserve.Engine(
        models,
        demo=True,
        allow_python=True,
        exit_on_error=True,
        poll_interval=0,
        max_request_bytes="4MiB",
    )
    yield asyncio.run(shared.start())
    asyncio.run(shared.stop())
