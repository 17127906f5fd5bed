"""Metadata, configuration and statistics. Each is the REST body and the gRPC message's fields."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from onnxserve import __version__
from onnxserve.codecs.v2.datatypes import DATATYPES, carried_type
from onnxserve.config.model_config import ModelConfig, TritonTensor
from onnxserve.config.pipelines import ENSEMBLE, GRAPH, PYTHON
from onnxserve.config.state_config import BATCH, TritonControl, TritonSequences
from onnxserve.config.triton_sequences import CONTROL_KINDS, PAIR_FIELDS
from onnxserve.control.messages import State
from onnxserve.core.element_types import BY_NAME
from onnxserve.core.signature import InputSpec, OutputSpec
from onnxserve.models.info import ModelInfo
from onnxserve.models.triton_tensors import lacks_batch_axis
from onnxserve.routes.service import Service
from onnxserve.telemetry.histograms import Tally
from onnxserve.telemetry.statistics import ModelStatistics

Spec = TypeVar("Spec", InputSpec, OutputSpec)

# Triton's platform in the metadata, and its platform and backend in the config.
_TRITON_KINDS = {
    GRAPH: ("onnxruntime_onnx", "onnxruntime_onnx", "onnxruntime"),
    ENSEMBLE: ("ensemble", "ensemble", ""),
    PYTHON: ("python", "", "python"),
}
_UNLISTED = TritonTensor(())
_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "sequence",
    "statistics",
]


def server_metadata() -> dict[str, Any]:
    return {"name": "onnxserve", "version": __version__, "extensions": _EXTENSIONS}


async def model_metadata(service: Service, name: str, version: str) -> dict[str, Any]:
    info = await service.loaded_info(name, version)
    statuses = reversed(service.model_statuses(name, version))

    def tensors(specs: Iterable[Spec]) -> list[dict[str, Any]]:
        return [
            {"name": spec.name, "datatype": datatype, "shape": shape}
            for spec, datatype, shape in _carried(specs)
        ]

    return {
        "name": info.name,
        "versions": [str(each.version) for each in statuses if each.state is State.READY],
        "platform": _TRITON_KINDS[info.config.kind][0],
        "inputs": tensors(_inputs(info)),
        "outputs": tensors(info.signature.outputs.values()),
    }


async def model_config(service: Service, name: str, version: str) -> dict[str, Any]:
    info = await service.loaded_info(name, version)
    config = info.config

    def tensors(
        specs: Iterable[Spec], entries: Mapping[str, TritonTensor]
    ) -> Iterator[tuple[Spec, TritonTensor, dict[str, Any]]]:
        for spec, datatype, shape in _carried(specs):
            entry = entries.get(spec.name, _UNLISTED)
            fields = {
                "name": spec.name,
                "data_type": "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}",
                "dims": shape[1:] if config.max_batch_size else shape,
                "is_shape_tensor": False,
            }
            if entry.reshape is not None:
                fields["reshape"] = {"shape": list(entry.reshape)}
            yield spec, entry, fields

    # Dims cannot describe a weight that has no batch axis beside inputs that have one.
    inputs = [spec for spec in _inputs(info) if not lacks_batch_axis(spec, config)]
    described = {
        "name": info.name,
        "platform": _TRITON_KINDS[config.kind][1],
        "backend": _TRITON_KINDS[config.kind][2],
        "max_batch_size": config.max_batch_size,
        "input": [
            fields | {"format": entry.format, "optional": spec.optional}
            for spec, entry, fields in tensors(inputs, config.triton_inputs)
        ],
        "output": [
            fields | {"label_filename": entry.label_file}
            for _, entry, fields in tensors(info.signature.outputs.values(), config.triton_outputs)
        ],
        "instance_group": _instance_groups(info),
        "parameters": {
            key: {"string_value": value} for key, value in config.triton_parameters.items()
        },
    }
    if config.ensemble:
        steps = [
            {
                "model_name": step.model,
                "model_version": -1 if step.version is None else step.version,
                "input_map": dict(step.inputs),
                "output_map": dict(step.outputs),
            }
            for step in config.ensemble
        ]
        described["ensemble_scheduling"] = {"step": steps}
    if info.state:  # perf_analyzer sends sequences if this is there.
        described["sequence_batching"] = _sequence_batching(info.state, config)
    elif config.triton_batch_sizes is not None and config.batching.mode != "off":
        described["dynamic_batching"] = {
            "preferred_batch_size": list(config.triton_batch_sizes),
            "max_queue_delay_microseconds": round(config.batching.max_delay_ms * 1000),
        }
    return described


async def model_statistics(service: Service, name: str, version: str) -> dict[str, Any]:
    found = await service.statistics(name, version)
    return {"model_stats": [_statistics(*key, each) for key, each in sorted(found.items())]}


def _sequence_batching(state: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    given = config.triton_sequences or TritonSequences({}, {})

    def data_type(element_name: str) -> str:
        datatype = DATATYPES.get(BY_NAME[element_name], "INVALID")
        return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"

    def dims(described: Mapping[str, Any]) -> list[int]:
        if written := given.states.get(described["input"]):
            return list(written.dims)
        sizes = described["initial_shape"][config.max_batch_size > 0 :]
        return [-1 if size in (BATCH, 0) else size for size in sizes]

    def control(own: TritonControl) -> dict[str, Any]:
        kind = next(name for name, ours in CONTROL_KINDS.items() if ours == own.kind)
        if not own.false_and_true:
            return {"kind": kind, "data_type": data_type(own.element_name)}
        pair = map(bool, own.false_and_true) if own.element_name == "bool" else own.false_and_true
        return {"kind": kind, PAIR_FIELDS[own.element_name]: list(pair)}

    return {
        "max_sequence_idle_microseconds": min(round(state["idle_timeout_s"] * 1e6), 2**63 - 1),
        "control_input": [
            {"name": name, "control": [control(own)]} for name, own in given.controls.items()
        ],
        "state": [
            {
                "input_name": each["input"],
                "output_name": each["output"],
                "data_type": data_type(each["element_type"]),
                "dims": dims(each),
            }
            for each in state["states"]
        ],
    }


def _instance_groups(info: ModelInfo) -> list[dict[str, Any]]:
    """A group's count is for each of its GPUs."""
    if info.config.kind == ENSEMBLE:
        return []
    if info.config.kind == PYTHON:
        return [{"name": info.name, "kind": "KIND_CPU", "count": info.session["sessions"]}]
    if "gpus" not in info.session:
        return [{"name": info.name, "kind": "KIND_CPU", "count": info.session["concurrency"]}]
    by_count: dict[int, list[int]] = {}
    for gpu in info.session["gpus"]:
        by_count.setdefault(gpu["concurrency"], []).append(gpu["device_id"])
    return [
        {"name": info.name, "kind": "KIND_GPU", "count": count, "gpus": gpus}
        for count, gpus in by_count.items()
    ]


def _inputs(info: ModelInfo) -> list[InputSpec]:
    """In config.pbtxt's order, since Triton's clients pick them by position."""
    specs = info.signature.inputs
    return [specs[name] for name in dict.fromkeys([*info.config.triton_inputs, *specs])]


def _carried(specs: Iterable[Spec]) -> Iterator[tuple[Spec, str, list[int]]]:
    """Leaves out what the protocol cannot carry. It has no unknown rank either: that is [-1]."""
    for spec in specs:
        if tensor := carried_type(spec.type):
            declared = (None,) if tensor.shape is None else tensor.shape
            shape = [size if isinstance(size, int) else -1 for size in declared]
            yield spec, DATATYPES[tensor.element], shape


def _statistics(name: str, version: int, statistics: ModelStatistics) -> dict[str, Any]:
    stages = {
        "success": statistics.succeeded,
        "fail": statistics.failed,
        "queue": statistics.queueing,
        "compute_input": statistics.decoding,
        "compute_infer": statistics.running,
        "compute_output": statistics.encoding,
        "cache_hit": Tally(),
        "cache_miss": Tally(),
    }
    return {
        "name": name,
        "version": str(version),
        "last_inference": int(statistics.last_request_epoch_s * 1000),
        "inference_count": statistics.row_count,
        "execution_count": sum(runs.count for runs in statistics.runs_by_rows.values()),
        "inference_stats": {stage: _duration(tally) for stage, tally in stages.items()},
        "batch_stats": [
            {
                "batch_size": runs.rows // runs.count,
                "compute_input": _duration(Tally(runs.count)),
                "compute_infer": _duration(runs),
                "compute_output": _duration(Tally(runs.count)),
            }
            for _, runs in sorted(statistics.runs_by_rows.items())
        ],
    }


def _duration(tally: Tally) -> dict[str, int]:
    return {"count": tally.count, "ns": tally.total_ns}
