"""Whether a model's graph shows that rows stay apart, and how its values lie in a batch."""

from onnxserve.analysis.rows import sizes
from onnxserve.analysis.rows.facts import Fact
from onnxserve.analysis.rows.follow import Follower, UnsafeNode
from onnxserve.core.batch_layout import BatchLayout
from onnxserve.core.errors import quoted
from onnxserve.core.signature import Signature
from onnxserve.core.value_types import TensorType
from onnxserve.schemas.onnx_messages import onnx_pb


def read_layout(model: onnx_pb.ModelProto, signature: Signature) -> BatchLayout:
    """Takes the graph's own signature. Never raises: what it cannot show to be safe is not."""
    row_inputs, shared_inputs = {}, []
    given = {}
    for spec in signature.required_inputs:
        if not isinstance(spec.type, TensorType) or spec.type.shape is None:
            return BatchLayout(obstacle=f"{spec.label} is not a tensor of known rank")
        # A request is merged only if its sizes agree wherever these names do.
        names = tuple(
            size if isinstance(size, str) and size != "?" else f"{spec.name}[{axis}]"
            for axis, size in enumerate(spec.type.shape)
        )
        shape = [
            sizes.Size(size) if isinstance(size, int) else sizes.named(name)
            for size, name in zip(spec.type.shape, names, strict=True)
        ]
        if spec.name in signature.batched_inputs and shape[0].symbols:
            shape[0], row_inputs[spec.name] = sizes.ROWS, names[1:]
        else:
            shared_inputs.append(spec.name)
            shape = [
                each if each.number is not None else sizes.unknown(spec.name, at)
                for at, each in enumerate(shape)
            ]
        given[spec.name] = Fact(tuple(shape))
    if not row_inputs:
        return BatchLayout(obstacle="no input has a batch axis of variable size")

    layout = BatchLayout(row_inputs, tuple(shared_inputs))
    try:
        outputs = dict(
            zip(
                (each.name for each in model.graph.output),
                Follower(model).graph(model.graph, given),
                strict=True,
            )
        )
    except UnsafeNode as error:
        return layout._replace(obstacle=str(error))
    except (KeyError, RecursionError):
        return layout._replace(obstacle="the graph cannot be followed")
    for name, fact in outputs.items():
        if (fact.shape or ())[:1] != (sizes.ROWS,) or fact.filler is not None:
            return layout._replace(obstacle=f"output {quoted(name)} does not have one row for each")
    by_size = {sizes.named(name): name for names in row_inputs.values() for name in names}
    output_axes = {
        name: tuple(map(by_size.get, fact.known_shape[1:])) for name, fact in outputs.items()
    }
    return layout._replace(output_axes=output_axes)
