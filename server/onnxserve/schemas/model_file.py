"""Reads a model's outline: the ModelProto without the data of its large initializers.

Parsing a whole model holds the GIL and as much memory as the file is long.
"""

import io
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from onnxserve.control.mapped_files import open_view
from onnxserve.core.errors import LoadFailed
from onnxserve.schemas.onnx_messages import onnx_pb
from onnxserve.schemas.wire import Field, field_header, scan_fields

_MODEL_GRAPH = 7
_GRAPH_INITIALIZER = 5
_TENSOR_DATA_FIELDS = {4, 5, 6, 7, 9, 10, 11}
# Small initializers stay, because they are shapes and axes more often than weights.
_KEPT_INITIALIZER_BYTES = 1024
_LFS_POINTER_START = b"version https://git-lfs"


def read_outline(
    source: Path | bytes | memoryview, with_data_of: Collection[str] = ()
) -> onnx_pb.ModelProto:
    """Raises LoadFailed for anything that is not a readable ONNX model."""
    try:
        with (
            source.open("rb") if isinstance(source, Path) else open_view(memoryview(source)) as file
        ):
            return _parse(file, with_data_of)
    except OSError as error:
        raise LoadFailed(f"the file cannot be read: {error.strerror}") from error


def all_nodes(model: onnx_pb.ModelProto) -> Iterator[onnx_pb.NodeProto]:
    """Every node of the graph, its subgraphs and the model's functions."""
    waiting = [model.graph.node, *(function.node for function in model.functions)]
    while waiting:
        for node in waiting.pop():
            yield node
            waiting.extend(graph.node for graph in subgraphs(node))


def may_take_pictures(outline: onnx_pb.ModelProto) -> bool:
    """By the ranks of its inputs alone, which is enough to tell whether to look for its files."""
    ranks = {len(each.type.tensor_type.shape.dim) for each in outline.graph.input}
    return not ranks.isdisjoint((3, 4))


def weights_files(model: onnx_pb.ModelProto) -> set[str]:
    """The locations, as the model spells them, of all its external data."""
    return {
        os.fsdecode(entry.value)
        for tensor in external_tensors(model)
        for entry in tensor.external_data
        if entry.key == "location"
    }


def external_tensors(model: onnx_pb.ModelProto) -> list[onnx_pb.TensorProto]:
    graphs = [model.graph]
    attributes = [each for function in model.functions for each in function.attribute_proto]
    for node in all_nodes(model):
        graphs += subgraphs(node)
        attributes += node.attribute
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    sparse_tensors = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for attribute in attributes:
        tensors += [attribute.t, *attribute.tensors]
        sparse_tensors += [attribute.sparse_tensor, *attribute.sparse_tensors]
    tensors += [part for tensor in sparse_tensors for part in (tensor.values, tensor.indices)]
    return [each for each in tensors if each.data_location == onnx_pb.TensorProto.EXTERNAL]


def zipmap_chains(model: onnx_pb.ModelProto) -> dict[str, list[onnx_pb.NodeProto]]:
    """For each output that is a ZipMap's: any Identity nodes from it back, and then the ZipMap."""
    producers = {name: node for node in model.graph.node for name in node.output}
    chains = {}
    for output in model.graph.output:
        chain, name = [], output.name
        while (node := producers.get(name)) and node.op_type == "Identity" and node not in chain:
            chain.append(node)
            name = "".join(node.input)
        if node and (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap"):
            chains[output.name] = [*chain, node]
    return chains


def subgraphs(node: onnx_pb.NodeProto) -> Iterator[onnx_pb.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _parse(file: BinaryIO, with_data_of: Collection[str]) -> onnx_pb.ModelProto:
    head = file.read(len(_LFS_POINTER_START))
    if not head:
        raise LoadFailed("the file is empty")
    if head == _LFS_POINTER_START:
        raise LoadFailed("the file is a Git LFS pointer, not a model; fetch it with `git lfs pull`")
    size_bytes = file.seek(0, io.SEEK_END)
    try:
        model = onnx_pb.ModelProto.FromString(
            b"".join(
                _slim_graph(file, field, with_data_of)
                if field.number == _MODEL_GRAPH
                else _copy(file, field)
                for field in scan_fields(file, 0, size_bytes)
            )
        )
    except DecodeError:
        raise LoadFailed("the file is not an ONNX model, or is cut short") from None
    if not model.HasField("graph"):
        raise LoadFailed("the file is not an ONNX model: it has no graph")
    if any(isinstance(value.name, bytes) for value in (*model.graph.input, *model.graph.output)):
        raise LoadFailed("the name of one of its inputs or outputs is not valid UTF-8")
    return model


def _slim_graph(file: BinaryIO, graph: Field, with_data_of: Collection[str]) -> bytes:
    body = b"".join(
        _slim_tensor(file, field, with_data_of)
        if field.number == _GRAPH_INITIALIZER and field.end - field.body > _KEPT_INITIALIZER_BYTES
        else _copy(file, field)
        for field in scan_fields(file, graph.body, graph.end)
    )
    return field_header(graph.number, len(body)) + body


def _slim_tensor(file: BinaryIO, tensor: Field, with_data_of: Collection[str]) -> bytes:
    body = b"".join(
        _copy(file, field)
        for field in scan_fields(file, tensor.body, tensor.end)
        if field.number not in _TENSOR_DATA_FIELDS
    )
    if with_data_of and onnx_pb.TensorProto.FromString(body).name in with_data_of:
        return _copy(file, tensor)
    return field_header(tensor.number, len(body)) + body


def _copy(file: BinaryIO, field: Field) -> bytes:
    file.seek(field.start)
    return file.read(field.end - field.start)
