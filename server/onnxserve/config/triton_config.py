"""Translates Triton's config.pbtxt into our settings."""

from typing import Annotated, Any

from onnxserve.config.checks import ConfigError, whole_number, wrong
from onnxserve.config.layers import Layer, check, model_layer
from onnxserve.config.model_config import (
    Folder,
    Threads,
    TritonTensor,
    TritonWarmup,
    TritonWarmupInput,
    is_inner_path,
)
from onnxserve.config.pbtxt import Message, parse_pbtxt
from onnxserve.config.pipelines import ENSEMBLE, GRAPH, PYTHON
from onnxserve.config.provider_options import SWITCH_VALUES
from onnxserve.config.triton_devices import CUDA_PARAMETERS, read_devices
from onnxserve.config.triton_document import config_document
from onnxserve.config.triton_sequences import delay_microseconds, read_sequences, sequence_settings
from onnxserve.core.errors import quoted

# In the order of their numbers, each with the name of its element type.
_DATA_TYPES = {
    "TYPE_INVALID": "",
    "TYPE_BOOL": "bool",
    **{f"TYPE_UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"TYPE_INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"TYPE_FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "TYPE_STRING": "string",
    "TYPE_BF16": "bfloat16",
}
_UNSUPPORTED = {
    "batch_input": "it needs inputs that Triton makes for ragged batches",
}
_KINDS = {
    "platform": {"onnxruntime_onnx": GRAPH, "ensemble": ENSEMBLE, "python": PYTHON},
    "backend": {"onnxruntime": GRAPH, "python": PYTHON},
}
_OPTIMIZATION_LEVELS = {0: "all", -1: "basic", 1: "extended", 2: "disabled"}
_ZeroOrOne = Annotated[int, whole_number(0, 1)]
_BatchSize = Annotated[int, whole_number(0)]
_THREAD_PARAMETERS = {
    "intra_op_thread_count": "intra_op_num_threads",
    "inter_op_thread_count": "inter_op_num_threads",
}
_SWITCH_PARAMETERS = {
    "enable_mem_arena": "enable_cpu_mem_arena",
    "enable_mem_pattern": "enable_mem_pattern",
}
# Ultralytics' client reads its class names from this one.
_CLIENTS_PARAMETER = "metadata"
_ENVIRONMENT_PARAMETER = "EXECUTION_ENV_PATH"
_FORMATS = ("FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW")
_WARMUP_FOLDER = "warmup"


def read_triton_config(content: str, folder: Folder) -> tuple[Layer, list[str]]:
    """The settings, and warnings of what has no effect here."""
    root = parse_pbtxt(content)
    kind = _kind(root)
    parameters = {
        each.text("key"): each.message("value").text("string_value")
        for each in root.messages("parameters")
        if each.fields
    }
    devices = read_devices(root, parameters)
    session, unused_parameters = _session(root, parameters)
    document = {
        "file": root.text("default_model_filename") or None,
        "versions": _versions(root.message("version_policy")),
        "session": session | {"execution_providers": devices.providers},
        "batching": _batching(root),
        "ensemble": list(map(_step, root.message("ensemble_scheduling").messages("step"))) or None,
        "labels": {
            output.text("name"): output.text("label_filename")
            for output in root.messages("output")
            if output.text("label_filename")
        },
    }
    layer, warnings = model_layer(document, folder), devices.warnings
    if kind == ENSEMBLE and "ensemble" not in layer:
        raise ConfigError("it is an ensemble, and its ensemble_scheduling has no step")
    if kind == PYTHON:
        layer["kind"], unused_parameters = PYTHON, []  # Its code reads them.
        layer["triton_document"] = config_document(root)
        if _ENVIRONMENT_PARAMETER in parameters:
            warnings.append(f"{_ENVIRONMENT_PARAMETER} is ignored: it runs in the server's Python")
    layer["pool"] = devices.pool
    layer["max_batch_size"] = check(_BatchSize, root.integer("max_batch_size"), "max_batch_size")
    for side in ("input", "output"):
        tensors = layer[f"triton_{side}s"] = {}
        for each in root.messages(side):
            if (name := each.text("name")) in tensors:
                warnings.append(f"{side} {quoted(name)} is listed twice, and the last one holds")
            tensors[name] = _tensor(each)
    layer["triton_name"] = root.text("name")
    layer["triton_parameters"] = parameters
    if root.has("dynamic_batching"):
        sizes = root.message("dynamic_batching").integers("preferred_batch_size")
        layer["triton_batch_sizes"] = tuple(size for size in sizes if 0 < size < 2**31)
    if root.has("sequence_batching"):
        block = root.message("sequence_batching")
        layer |= model_layer({"sequences": sequence_settings(block)}, folder)
        layer["triton_sequences"] = read_sequences(block, folder, _element_name)
    layer["triton_warmups"] = _warmups(root, folder, warnings)
    if unused_parameters:
        names = ", ".join(unused_parameters)
        warnings.append(f"these parameters are shown to clients, and change nothing: {names}")
    if ignored := sorted(set(root.unread_keys())):
        warnings.append(f"these fields are ignored: {', '.join(ignored)}")
    return layer, warnings


def _kind(root: Message) -> str:
    for field, reason in _UNSUPPORTED.items():
        if root.has(field):
            raise ConfigError(reason)
    if root.message("model_transaction_policy").switch("decoupled"):
        raise ConfigError("it is decoupled, and each request gets exactly one reply here")
    kind = ENSEMBLE if root.has("ensemble_scheduling") else GRAPH
    for field, kinds in _KINDS.items():
        if (named := root.text(field)) and named not in kinds:
            raise ConfigError(
                f"its {field} is {quoted(named)}; those served are {', '.join(kinds)}"
            )
        kind = kinds.get(named, kind)
    if kind != GRAPH and root.has("sequence_batching"):
        raise ConfigError("it has sequence_batching, and state is kept only for ONNX models")
    return kind


def _step(step: Message) -> dict[str, Any]:
    def names(field: str) -> dict[str, str]:
        return {each.text("key"): each.text("value") for each in step.messages(field)}

    version = step.integer("model_version", -1)
    return {
        "model": step.text("model_name") or None,
        "version": version if version > 0 else None,
        "inputs": names("input_map"),
        "outputs": names("output_map"),
    }


def _versions(policy: Message) -> Any:
    if policy.messages("all"):
        return "all"
    if policy.has("specific"):
        return policy.message("specific").integers("versions")
    return (
        {"latest": policy.message("latest").integer("num_versions", 1)} if policy.fields else None
    )


def _batching(root: Message) -> dict[str, Any]:
    dynamic = root.message("dynamic_batching")
    max_rows = max(dynamic.integers("preferred_batch_size") or [root.integer("max_batch_size")])
    sequence_delay = delay_microseconds(root.message("sequence_batching"))
    return {
        "mode": "auto" if root.has("dynamic_batching") else None,
        "max_rows": max_rows if max_rows > 0 else None,
        "max_delay_ms": dynamic.integer("max_queue_delay_microseconds", sequence_delay) / 1000
        or None,
    }


def _session(root: Message, parameters: dict[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Also gives the parameters that nothing here reads."""
    optimization = root.message("optimization")
    session: dict[str, Any] = {
        "custom_op_libraries": root.message("model_operations").texts("op_library_filename")
        or None,
        "config_entries": {},
    }
    if optimization.has("graph"):
        level = optimization.message("graph").integer("level")
        if level not in _OPTIMIZATION_LEVELS:
            optimization.message("graph").mark_unread("level")
        session["graph_optimization_level"] = _OPTIMIZATION_LEVELS.get(level, "all")
    unused = []
    for key, value in parameters.items():
        where, word = f"parameters.{key}", value.strip().lower()
        if key in _THREAD_PARAMETERS:  # To Triton, any count below 1 is the default.
            is_negative = word[:1] == "-" and word[1:].isdigit()
            session[_THREAD_PARAMETERS[key]] = 0 if is_negative else check(Threads, word, where)
        elif key in _SWITCH_PARAMETERS:
            if word not in SWITCH_VALUES:
                raise wrong(where, value, "1, 0, true or false")
            session[_SWITCH_PARAMETERS[key]] = SWITCH_VALUES[word]
        elif key == "execution_mode":
            session[key] = "parallel" if check(_ZeroOrOne, word, where) else "sequential"
        elif key.startswith("session."):
            session["config_entries"][key] = value
        elif key not in (_CLIENTS_PARAMETER, *CUDA_PARAMETERS):
            unused.append(key)
    return session, unused


def _tensor(tensor: Message) -> TritonTensor:
    reshape = tuple(tensor.message("reshape").integers("shape")) if tensor.has("reshape") else None
    layout = tensor.choice("format", _FORMATS)
    if tensor.is_unread("format"):
        raise wrong(tensor.key("format"), tensor.text("format"), f"one of {', '.join(_FORMATS)}")
    return TritonTensor(
        tuple(tensor.integers("dims")),
        reshape,
        layout,
        _element_name(tensor),
        tensor.switch("optional"),
        tensor.text("label_filename") if tensor.path == "output" else "",
    )


def _element_name(tensor: Message) -> str:
    return _DATA_TYPES[tensor.choice("data_type", tuple(_DATA_TYPES))]


def _warmups(root: Message, folder: Folder, warnings: list[str]) -> tuple[TritonWarmup, ...]:
    """A model serves without its warm-up, so a bad sample is only warned of."""
    samples = []
    try:
        for number, sample in enumerate(root.messages("model_warmup"), 1):
            label = f"model_warmup {quoted(name) if (name := sample.text('name')) else number}"
            try:
                samples.append(_warmup(sample, label, folder))
            except ConfigError as error:
                sample.mark_read()
                warnings.append(f"{label} is skipped: {error}")
    except ConfigError as error:
        warnings.append(str(error))
    return tuple(samples)


def _warmup(sample: Message, label: str, folder: Folder) -> TritonWarmup:
    if (batch_size := sample.integer("batch_size")) < 1:
        raise ConfigError("it needs a batch_size of 1 or more")
    inputs = {}
    for entry in sample.messages("inputs"):
        name, given = entry.text("key"), entry.message("value")
        dims, file = tuple(given.integers("dims")), given.text("input_data_file")
        if min(dims, default=0) < 0:
            raise wrong(f"the dims of {quoted(name)}", list(dims), "fixed sizes")
        if file and not is_inner_path(file):
            raise wrong("input_data_file", file, f"a path inside the folder {_WARMUP_FOLDER}")
        if not (file or given.has("zero_data") or given.has("random_data")):
            raise ConfigError(f"{quoted(name)} needs zero_data, random_data or input_data_file")
        given.switch("zero_data")
        path = folder.path.absolute() / _WARMUP_FOLDER / file if file else None
        is_random = given.switch("random_data")
        inputs[name] = TritonWarmupInput(_element_name(given), dims, is_random, path)
    return TritonWarmup(label, batch_size, max(sample.integer("count"), 1), inputs)
