import pytest

from support import sequences, zoo
from support.folders import QUICK_POLL, write
from support.server import Server

# The state's batch axis is 1, a step fails if `at` is out of range, and order changes the answer.
FOLD = """
g (float[b, n] x, int64[b, 1] at, float[2, b, 1] h) => (float[b, 1] y, float[2, b, 1] hn)
<float two = {%s}, int64 zero = {0}, int64[1] last = {1}> {
    picked = GatherElements<axis = 1>(x, at)
    scaled = Mul(h, two)
    hn = Add(scaled, picked)
    y = Gather(hn, zero)
}"""
GROW = "g (int64[n] x, int64[m] past) => (int64[k] present) { present = Concat<axis=0>(past, x) }"
DIVIDE = """g (int64[1] a, int64[1] b, int64[1] s) => (int64[1] y, int64[1] sn) {
    y = Div(a, b)
    sn = Add(s, y)
}"""
WIDE = """g (float[1] x, float[n] s) => (float[1] y, float[n] sn) {
    sn = Add(s, x)
    y = ReduceMax(sn)
}"""
CONTROLLED = """
g (int32[b, 1] x, int32[b, 1] total, float[b, 1] START, int32[b, 1] END, bool[b, 1] READY,
   uint64[b, 1] ID) => (int32[b, 1] y, int32[b, 1] totalN, float[b, 1] start, int32[b, 1] end,
   bool[b, 1] ready, uint64[b, 1] id) {
    totalN = Add(total, x)
    y = Identity(totalN)
    start = Identity(START)
    end = Identity(END)
    ready = Identity(READY)
    id = Identity(ID)
}"""
PBTXT = """
max_batch_size: 8
input { name: "x" data_type: TYPE_INT32 dims: 1 }
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input [
    { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1.5] } },
    { name: "END" control { kind: CONTROL_SEQUENCE_END int32_false_true: [3, 4] } },
    { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
    { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
  ]
  state {
    input_name: "total" output_name: "totalN" data_type: TYPE_INT32 dims: 1
    initial_state { data_type: TYPE_INT32 dims: 1 data_file: "hundred" name: "first" }
  }
}"""


def put_fold(path, factor=2):
    zoo.save(zoo.from_text(FOLD % factor), path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    put_fold(folder / "fold/1/model.onnx")
    write(folder / "fold/config.yaml", "{state: {h: hn}, batching: safe}")
    for name, limits in (
        ("grow", "{max_count: 3, max_bytes: 800}"),
        ("fleeting", "{idle_timeout_s: 0.1}"),
    ):
        zoo.save(zoo.from_text(GROW), folder / f"{name}.onnx")
        state = "state: {past: {output: present, shape: [0]}}"
        write(folder / f"{name}.yaml", f"{state}\nsequences: {limits}")
    zoo.save(zoo.from_text(DIVIDE), folder / "divide.onnx")
    write(folder / "divide.yaml", "state: {s: sn}")
    zoo.save(zoo.from_text(CONTROLLED), folder / "triton/1/model.onnx")
    write(folder / "triton/config.pbtxt", PBTXT)
    write(folder / "triton/initial_state/hundred", (100).to_bytes(4, "little"))
    zoo.save(zoo.from_text(WIDE), folder / "wide.onnx")
    write(
        folder / "wide.yaml",
        "state: {s: {output: sn, shape: [2000000]}}\nqueue: {max_bytes: 20MiB}\nbatching: off",
    )
    return folder


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    return write(tmp_path_factory.mktemp("keys") / "keys.txt", f"{sequences.KEY}\nother\n")


@pytest.fixture(scope="session")
def stateful(models, keys):
    with Server(models, "--workers=2", f"--api-key-file={keys}", QUICK_POLL) as running:
        running.http.headers["authorization"] = f"Bearer {sequences.KEY}"
        yield running


@pytest.fixture
def update_fold(models):
    return lambda version, factor: put_fold(models / f"fold/{version}/model.onnx", factor)
