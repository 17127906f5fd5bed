"""What counts against --max-run-memory, what a session keeps, and how rows are counted."""

import numpy as np
import pytest

from support import zoo
from support.clients import CLIENTS
from support.folders import write
from support.metrics import metric
from support.refusals import refused
from support.server import Server

MIB = 2**20
PEAK = zoo.from_text("""g (int64[1] shape) => (float[1] y) {
    zeros = ConstantOfShape(shape)
    y = ReduceMax(zeros)
}""")
RANKS = zoo.from_text("""g (float[1, 16] user, float[n, 16] items) => (float[n, 16] y) {
    y = Mul(user, items)
}""")


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Twelve models of 4 MiB, which together are over the cap."""
    models = tmp_path_factory.mktemp("crowded")
    for number in range(12):
        zoo.save(zoo.matmul(1024, fill=number), models / f"heavy{number}.onnx")
    zoo.save(PEAK, models / "peak.onnx")
    zoo.save(RANKS, models / "ranks.onnx")
    zoo.save(RANKS, models / "planned.onnx")
    write(models / "planned.yaml", "session: {enable_mem_pattern: true}")
    flags = ("--max-run-memory=32MiB", "--batching=off", "--intra-op-num-threads=1")
    with Server(models, *flags) as server:
        yield server


def test_weights_neither_use_up_the_cap_nor_lift_it(crowded):
    client = CLIENTS["v2-grpc-raw"](crowded)
    assert client.infer("peak", {"shape": np.array([24 * MIB // 4])})["y"].tolist() == [0]
    for size_mib in (40, 200):
        with refused(413, "--max-run-memory"):
            client.infer("peak", {"shape": np.array([size_mib * MIB // 4])})


def test_memory_plans_are_kept_only_where_callers_cannot_add_to_them(crowded):
    def keeps_plans(model):
        metadata = crowded.http.get(f"/v1/models/{model}/metadata").json()
        return metadata["session"]["enable_mem_pattern"]

    assert [keeps_plans(each) for each in ("peak", "ranks", "planned")] == [True, False, True]


def test_rows_are_counted_exactly_and_by_the_input_that_has_most(crowded):
    inputs = {"user": np.ones((1, 16), np.float32), "items": np.ones((513, 16), np.float32)}
    CLIENTS["v2-grpc-raw"](crowded).infer("ranks", inputs)
    assert metric(crowded.http, "onnxserve_batch_rows_sum", model="ranks") == 513
    (found,) = crowded.http.get("/v2/models/ranks/stats").json()["model_stats"]
    assert (found["inference_count"], found["batch_stats"][0]["batch_size"]) == (513, 513)
