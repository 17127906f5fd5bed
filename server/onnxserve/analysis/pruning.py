"""Cuts a model down to the nodes that some of its outputs need."""

import functools
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from onnxserve.control.mapped_files import map_file
from onnxserve.core.element_types import BY_NUMBER
from onnxserve.schemas.model_file import external_tensors, read_outline, subgraphs, weights_files
from onnxserve.schemas.onnx_messages import onnx_pb


def pruner_of(
    path: Path, outline: onnx_pb.ModelProto
) -> Callable[[Collection[str], int], tuple[bytes, int] | None]:
    """`prune` for this model. It holds on to the files, and so works after they are deleted."""
    if len(outline.graph.output) < 2:
        return lambda *_: None
    weights = {name: map_file(path.parent / name) for name in weights_files(outline)}
    return functools.partial(prune, map_file(path), weights_by_location=weights)


def prune(
    source: bytes | memoryview,
    output_names: Collection[str],
    max_bytes: int,
    weights_by_location: Mapping[str, memoryview] = {},
) -> tuple[bytes, int] | None:
    """The smaller model, with its weights inside, and its size. None if it is no smaller, or too
    large."""
    outline = read_outline(source)
    nodes = outline.graph.node
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needed_values, kept = set(output_names), set()
    waiting = list(output_names)
    while waiting:
        index = producers.get(waiting.pop())
        if index is not None and index not in kept:
            kept.add(index)
            consumed = set(_consumed_names(nodes[index]))
            needed_values |= consumed
            waiting += consumed
    if len(kept) == len(nodes):
        return None
    # Callers may still send every input, overridable initializers included.
    if outline.ir_version >= 4:
        needed_values.update(value.name for value in outline.graph.input)
    weights = [tensor for tensor in outline.graph.initializer if tensor.name in needed_values]
    size_bytes = outline.ByteSize() + sum(map(_size_bytes, weights))
    if size_bytes > max_bytes:
        return None
    model = read_outline(source, with_data_of=needed_values)
    _cut(model.graph, kept, needed_values, set(output_names))
    external = [(each, _data_of(each, weights_by_location)) for each in external_tensors(model)]
    size_bytes = max(size_bytes, sum(len(data) for _, data in external))
    if size_bytes > max_bytes:
        return None
    for tensor, data in external:
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        tensor.raw_data = bytes(data)
    return model.SerializeToString(), size_bytes


def _data_of(tensor: onnx_pb.TensorProto, files: Mapping[str, memoryview]) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    rest = files[os.fsdecode(entries["location"])][int(entries.get("offset") or 0) :]
    return rest[: int(entries.get("length") or 0) or _size_bytes(tensor)]


def _cut(graph: onnx_pb.GraphProto, kept: set[int], needed: set[str], asked: set[str]) -> None:
    produced = {name for index in kept for name in graph.node[index].output if name}
    # A value that the removed nodes read stays visible as an output. Otherwise the runtime could
    # fuse it away, and round differently than it does for the whole graph.
    visible = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if index not in kept:
            visible.update(_consumed_names(graph.node[index]))
            del graph.node[index]
    declared = {output.name: output for output in graph.output}
    outputs = [
        declared.get(name, onnx_pb.ValueInfoProto(name=name))
        for name in sorted(asked | visible & produced)
    ]
    unused = {tensor.name for tensor in graph.initializer} - needed
    graph.ClearField("output")
    graph.output.extend(outputs)
    for values in (graph.initializer, graph.input):
        for index in reversed(range(len(values))):
            if values[index].name in unused:
                del values[index]


def _consumed_names(node: onnx_pb.NodeProto) -> Iterator[str]:
    """A subgraph reads outer values by name, so all the names inside it count."""
    yield from node.input
    for graph in subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from _consumed_names(inner)


def _size_bytes(tensor: onnx_pb.TensorProto) -> int:
    element = BY_NUMBER.get(tensor.data_type)
    return math.prod(tensor.dims) * (element.dtype.itemsize if element else 8)
