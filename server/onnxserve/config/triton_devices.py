"""Where config.pbtxt wants a model to run: its instance groups and accelerators."""

import os
from collections import Counter
from typing import Any, NamedTuple

from onnxserve.config.checks import wrong
from onnxserve.config.layers import check
from onnxserve.config.model_config import Runs
from onnxserve.config.pbtxt import Message

# Among the model's own `parameters`, where Triton took them before it had a `cuda` accelerator.
CUDA_PARAMETERS = (
    "arena_extend_strategy",
    "cudnn_conv_algo_search",
    "do_copy_in_default_stream",
    "gpu_mem_limit",
)
_KINDS = ("KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL")
_PRECISIONS = ("FP32", "FP16", "BF16", "INT8")
_TENSORRT_OPTIONS = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
# NVIDIA's driver on Linux, on a Jetson and under WSL.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg")


class Devices(NamedTuple):
    providers: list[dict[str, str]] | None  # None leaves them to the server's default.
    pool: dict[str, Any]
    warnings: list[str]


def read_devices(root: Message, parameters: dict[str, str]) -> Devices:
    groups = root.messages("instance_group")
    kinds = [group.choice("kind", _KINDS) for group in groups]
    accelerators = root.message("optimization").message("execution_accelerators")
    gpu_accelerators = accelerators.messages("gpu_execution_accelerator")
    may_use_gpu = set(kinds) != {"KIND_CPU"}
    warnings = []
    if "KIND_GPU" in kinds or (gpu_accelerators and may_use_gpu and has_gpu()):
        providers = _with_cuda(list(map(_accelerator, gpu_accelerators)), parameters)
        if "KIND_CPU" in kinds:
            warnings.append("its KIND_CPU instances are ignored, since it has some on a GPU")
    else:
        on_cpu = list(map(_accelerator, accelerators.messages("cpu_execution_accelerator")))
        providers = on_cpu or ([{"name": "cpu"}] if "KIND_CPU" in kinds else [])
        for accelerator in gpu_accelerators:
            accelerator.mark_read()
        unused = ["gpu_execution_accelerator"] if gpu_accelerators else []
        if unused := unused + [key for key in CUDA_PARAMETERS if key in parameters]:
            warnings.append(
                f"these are ignored, since no instance is KIND_GPU: {', '.join(unused)}"
            )
    return Devices(providers or None, _pool(groups, kinds), warnings)


def has_gpu() -> bool:
    """It decides what KIND_AUTO means. Asking the driver would start CUDA in the supervisor."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(os.path.exists, _GPU_DEVICE_FILES))


def _with_cuda(on_gpu: list[dict[str, str]], parameters: dict[str, str]) -> list[dict[str, str]]:
    """CUDA comes last, and runs whatever the others cannot."""
    cuda = {"name": "cuda"} | {key: parameters[key] for key in CUDA_PARAMETERS if key in parameters}
    for each in on_gpu:
        cuda |= each if each["name"] == "cuda" else {}
    return [*(each for each in on_gpu if each["name"] != "cuda"), cuda]


def _accelerator(accelerator: Message) -> dict[str, str]:
    options = {each.text("key"): each.text("value") for each in accelerator.messages("parameters")}
    name = accelerator.text("name")
    if name == "tensorrt":
        precision = options.pop("precision_mode", "FP32")
        if precision.upper() not in _PRECISIONS:
            raise wrong("precision_mode", precision, f"one of {', '.join(_PRECISIONS)}")
        options = {_TENSORRT_OPTIONS.get(key, key): value for key, value in options.items()}
        if precision.upper() != "FP32":
            options[f"trt_{precision.lower()}_enable"] = "True"
    elif name == "openvino":  # Otherwise it takes the device that its wheel was built for.
        options.setdefault("device_type", "CPU")
    return options | {"name": name}


def _pool(groups: list[Message], kinds: list[str]) -> dict[str, Any]:
    """Triton's instances are runs at once, which one session can take."""
    on_cpu, on_every_gpu, by_gpu = 0, 0, Counter[int]()
    for group, kind in zip(groups, kinds, strict=True):
        group.text("name")
        count = check(Runs, group.integer("count") or 1, "instance_group.count")
        on_cpu += count if kind != "KIND_GPU" else 0
        if kind != "KIND_CPU":
            device_ids = group.integers("gpus")
            if any(each < 0 for each in device_ids):
                group.mark_unread("gpus")
                device_ids = []
            by_gpu.update(dict.fromkeys(device_ids, count))
            on_every_gpu += 0 if device_ids else count
    pool: dict[str, Any] = {"device_ids": () if on_every_gpu else tuple(sorted(by_gpu))}
    if not any(group.integer("count") for group in groups):
        return pool
    check(Runs, max(on_cpu, on_every_gpu + max(by_gpu.values(), default=0)), "instance_group.count")
    return pool | {
        "concurrency": None,  # The counts win over the server's default.
        "runs_on_cpu": on_cpu,
        "runs_on_every_gpu": on_every_gpu,
        "runs_by_gpu": dict(by_gpu),
    }
