"""Installs and starts the servers that onnxserve is compared with, each at its best settings."""

import contextlib
import json
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime

from harness import SERVER_CORE, Running, serving, sources

Models = Mapping[str, Path]
Started = contextlib.AbstractContextManager[Running]

# A peer that can merge requests does so, unless the model's name ends in this.
UNMERGED = "-unmerged"

_HERE = Path(__file__).resolve().parent
# Beside the virtual environment, so work trees that share it share the peers too.
_ENVIRONMENTS = Path(sys.prefix).parent / "build" / "peers"
_PYTHON = "{}.{}".format(*sys.version_info)
_TRITON_TYPES = {
    onnx.TensorProto.FLOAT: "TYPE_FP32",
    onnx.TensorProto.INT64: "TYPE_INT64",
    onnx.TensorProto.STRING: "TYPE_STRING",
}
_MAX_MESSAGE_BYTES = 2**27
_GPU_RUNTIME = "onnxruntime-gpu[cuda,cudnn]"


def pip_triton(
    models: Models, scratch: Path, provider: str = "cpu", cores: Sequence[int] = (SERVER_CORE,)
) -> Started:
    """With `cuda` it has two instances, as onnxserve has two lanes.

    It also serves whatever lies in `triton/models` under `scratch`.
    """
    name, runtime = (
        ("triton-gpu", _GPU_RUNTIME) if provider == "cuda" else ("triton", "onnxruntime")
    )
    environment = _environment(name, "nvidia-pytriton==0.7.0", runtime=runtime)
    packages = environment / f"lib/python{_PYTHON}/site-packages"
    home, backend = packages / "pytriton/tritonserver", scratch / "triton/backends/python"
    shutil.copytree(home / "backends/python", backend)
    shutil.copy(home / f"python_backend_stubs/{_PYTHON}/triton_python_backend_stub", backend)
    repository = scratch / "triton/models"
    for name, path in models.items():
        (repository / name / "1").mkdir(parents=True)
        shutil.copy(_HERE / "triton_model.py", repository / name / "1/model.py")
        model, own_path = _without_zipmap(onnx.load(path)), repository / name / "model.onnx"
        onnx.save(model, own_path)
        config = _triton_config(model.graph, own_path, 2 if provider == "cuda" else 1)
        merging = "" if name.endswith(UNMERGED) else "dynamic_batching {}"
        (repository / name / "config.pbtxt").write_text(config + merging)
    libraries = [sysconfig.get_config_var("LIBDIR"), packages / "nvidia_pytriton.libs"]
    return serving(
        *(home / "bin/tritonserver", f"--model-repository={repository}"),
        *(
            f"--backend-directory={backend.parent}",
            "--allow-metrics=false",
            "--exit-timeout-secs=1",
        ),
        *("--http-address=127.0.0.1", "--http-port={http}"),
        *("--grpc-address=127.0.0.1", "--grpc-port={grpc}"),
        env={
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "PEER_PACKAGES": str(packages),
            "PEER_PROVIDER": provider,
        },
        cores=cores,
    )


def mlserver(models: Models, scratch: Path) -> Started:
    # It crashes on newer uvloop, and its two instrumentation packages must be of one release.
    pins = (f"opentelemetry-instrumentation-{each}==0.60b1" for each in ("fastapi", "grpc"))
    environment = _environment("mlserver", "mlserver==1.7.1", "uvloop==0.21.0", "httptools", *pins)
    repository = scratch / "mlserver"
    for name, path in models.items():
        (repository / name).mkdir(parents=True)
        shutil.copy(_HERE / "mlserver_runtime.py", repository / name)
        own = {
            "name": name,
            "implementation": "mlserver_runtime.OnnxModel",
            "parameters": {"uri": str(path)},
        }
        if not name.endswith(UNMERGED):
            own |= {"max_batch_size": 32, "max_batch_time": 0.002}
        (repository / name / "model-settings.json").write_text(json.dumps(own))
    settings = {
        "debug": False,
        "parallel_workers": 0,
        "host": "127.0.0.1",
        "metrics_endpoint": None,
        "gzip_enabled": False,
        "grpc_max_message_length": _MAX_MESSAGE_BYTES,
    }
    (repository / "settings.json").write_text(json.dumps(settings))
    return serving(
        *(environment / "bin/mlserver", "start", repository),
        env={"MLSERVER_HTTP_PORT": "{http}", "MLSERVER_GRPC_PORT": "{grpc}"},
        ready_path=f"/v2/models/{max(models)}/ready",
    )


def fastapi_route(models: Models, _scratch: Path) -> Started:
    return serving(sys.executable, _HERE / "fastapi_route.py", "{http}", *sources(models))


def empty_grpcio(_models: Models, _scratch: Path) -> Started:
    return serving(sys.executable, _HERE / "empty_grpcio.py", "{http}", "{grpc}")


def _environment(name: str, *requirements: str, runtime: str = "onnxruntime") -> Path:
    """A virtual environment with the same onnxruntime as ours. It is kept for later runs."""
    folder, wanted = (
        _ENVIRONMENTS / name,
        [*requirements, f"{runtime}=={onnxruntime.__version__}"],
    )
    stamp = folder / "installed.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != wanted:
        print(f"installing {name} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text(json.dumps(wanted))
    return folder


def _without_zipmap(model: onnx.ModelProto) -> onnx.ModelProto:
    """Triton has no maps, so its users export without them. That is also the faster graph."""
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            (output,) = (each for each in model.graph.output if each.name == node.output[0])
            output.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, None])
            )
            node.CopyFrom(onnx.helper.make_node("Identity", list(node.input), list(node.output)))
    return model


def _triton_config(graph: onnx.GraphProto, path: Path, instance_count: int) -> str:
    lines = ['backend: "python"', "max_batch_size: 64"]
    lines.append(f"instance_group [{{kind: KIND_CPU count: {instance_count}}}]")
    lines.append(f'parameters {{key: "path" value: {{string_value: "{path}"}}}}')
    for role, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            dims = [each.dim_value or -1 for each in tensor.shape.dim[1:]]
            data_type = _TRITON_TYPES[tensor.elem_type]
            shape = f"dims: {dims}" if dims else "dims: [1] reshape {shape: []}"
            lines.append(f'{role} {{name: "{value.name}" data_type: {data_type} {shape}}}')
    return "\n".join([*lines, ""])
