"""Session options: from a config, and back from a live session."""

from typing import Any

import onnxruntime

from onnxserve.config.model_config import SessionConfig

FATAL_ONLY = 4
_WARNINGS_TOO = 2

_OPTIMIZATION_LEVELS = {
    "disabled": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_EXECUTION_MODES = {
    "sequential": onnxruntime.ExecutionMode.ORT_SEQUENTIAL,
    "parallel": onnxruntime.ExecutionMode.ORT_PARALLEL,
}
# Spinning on between runs burns half a core at twenty small requests a second.
_NO_IDLE_SPINNING = {
    "session.force_spinning_stop": "1",
    "session.intra_op.spin_duration_us": "1000",
}


def set_runtime_log(is_verbose: bool) -> None:
    """Some failures of a run go to the process-wide logger, where a caller could make a flood."""
    onnxruntime.set_default_logger_severity(_WARNINGS_TOO if is_verbose else FATAL_ONLY)


def session_options(
    config: SessionConfig, threads: int, entries: dict[str, str]
) -> onnxruntime.SessionOptions:
    """`threads` is used where the config leaves a count open. The config's entries win."""
    options = onnxruntime.SessionOptions()
    # The runtime's own count ignores the affinity mask and the cgroup quota, and pins its threads.
    options.intra_op_num_threads = config.intra_op_num_threads or threads
    is_parallel = config.execution_mode == "parallel"
    # With one thread across operators, the runtime turns parallel execution off.
    options.inter_op_num_threads = config.inter_op_num_threads or (
        max(threads, 2) if is_parallel else 1
    )
    options.graph_optimization_level = _OPTIMIZATION_LEVELS[config.graph_optimization_level]
    options.execution_mode = _EXECUTION_MODES[config.execution_mode]
    options.enable_cpu_mem_arena = config.enable_cpu_mem_arena
    options.enable_mem_pattern = bool(config.enable_mem_pattern)
    options.logid = config.log_id
    options.log_severity_level = config.log_severity_level
    for key, value in {**_NO_IDLE_SPINNING, **entries, **config.config_entries}.items():
        options.add_session_config_entry(key, value)
    for library in config.custom_op_libraries:
        options.register_custom_ops_library(library)
    return options


def options_in_effect(
    native: onnxruntime.InferenceSession, config: SessionConfig
) -> dict[str, Any]:
    options = native.get_session_options()
    levels = {level: name for name, level in _OPTIMIZATION_LEVELS.items()}
    modes = {mode: name for name, mode in _EXECUTION_MODES.items()}
    return {
        "execution_providers": list(native.get_providers()),
        "provider_options": native.get_provider_options(),
        "intra_op_num_threads": options.intra_op_num_threads,
        "inter_op_num_threads": options.inter_op_num_threads,
        "graph_optimization_level": levels[options.graph_optimization_level],
        "enable_cpu_mem_arena": options.enable_cpu_mem_arena,
        "enable_mem_pattern": options.enable_mem_pattern,
        "execution_mode": modes[options.execution_mode],
        "log_id": options.logid,
        "log_severity_level": options.log_severity_level,
        "config_entries": {
            key: options.get_session_config_entry(key) for key in config.config_entries
        },
    }
