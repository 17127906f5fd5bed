"""What a config says that is untrue of its graph, or has no effect on it, yet lets it serve."""

from collections.abc import Iterator

from onnxserve.analysis.batch_layout import BatchLayout
from onnxserve.core.errors import quoted, quoted_list
from onnxserve.core.signature import Signature
from onnxserve.models.info import ModelInfo
from onnxserve.models.labels import unused_labels
from onnxserve.models.triton_tensors import mismatches


def config_warnings(info: ModelInfo, graph: Signature, layout: BatchLayout) -> Iterator[str]:
    config, public = info.config, info.signature
    if config.triton_name not in ("", info.name):
        yield (
            f"config.pbtxt names it {quoted(config.triton_name)}, "
            f"and it is served as {quoted(info.name)}"
        )
    yield from mismatches(graph, public, config)
    yield from unused_labels(public.outputs, config)
    if not config.warmup and (config.samples or config.triton_warmups):
        yield f"`{'samples' if config.samples else 'model_warmup'}` is not run, since warmup is off"
    if config.has_state and config.placement == "worker":
        yield "placement is worker, and a model with state always runs in a model process"
    if config.inputs or config.outputs:
        yield "`inputs` and `outputs` are for Python models and ensembles; a graph has its own"
    batching = config.batching
    if batching.mode == "on" and not layout.row_inputs:
        yield f"batching is on, and no requests can be merged: {layout.obstacle}"
    if unknown := [name for name in batching.pad if name not in graph.inputs]:
        known = quoted_list(graph.inputs)
        yield f"batching.pad names {quoted_list(unknown)}; the model has {known}"
