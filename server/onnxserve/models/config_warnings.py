"""What a config says that is untrue of its graph, or has no effect on it, yet lets it serve."""

from collections.abc import Iterator

from onnxserve.analysis.batch_layout import BatchLayout
from onnxserve.config.model_config import UNNAMED
from onnxserve.core.errors import quoted, quoted_list
from onnxserve.core.signature import Signature
from onnxserve.models.info import ModelInfo
from onnxserve.models.labels import miscounted
from onnxserve.models.triton_tensors import mismatches


def config_warnings(info: ModelInfo, graph: Signature, layout: BatchLayout) -> Iterator[str]:
    config, public = info.config, info.signature
    if config.triton_name not in ("", info.name):
        yield (
            f"config.pbtxt names it {quoted(config.triton_name)}, "
            f"and it is served as {quoted(info.name)}"
        )
    yield from mismatches(graph, public, config)
    for name, labels in config.labels.items():
        if name in public.outputs and labels and not public.outputs[name].labels:
            problem = miscounted(labels, public.outputs[name])
            yield f"{problem}; V2 requests to classify that output are refused"
        elif name not in public.outputs and (
            name != UNNAMED or not any(spec.labels for spec in public.outputs.values())
        ):
            yield "its labels are for an output that config.pbtxt does not list, so none has them"
    if not config.warmup and (config.samples or config.triton_warmups):
        yield f"`{'samples' if config.samples else 'model_warmup'}` is not run, since warmup is off"
    batching = config.batching
    if batching.mode == "on" and not layout.row_inputs:
        yield f"batching is on, and no requests can be merged: {layout.obstacle}"
    if unknown := [name for name in batching.pad if name not in graph.inputs]:
        known = quoted_list(graph.inputs)
        yield f"batching.pad names {quoted_list(unknown)}; the model has {known}"
