"""Takes facts through a graph, its subgraphs and its functions, node by node."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence

# Importing a module of rules is what registers them.
from onnxserve.analysis.rows import (  # noqa: F401
    axis_rules,
    control_rules,
    elementwise_rules,
    fused_rules,
    layer_rules,
    ml_rules,
    shape_rules,
)
from onnxserve.analysis.rows.bound_rules import with_bounds
from onnxserve.analysis.rows.constants import tensor_fact
from onnxserve.analysis.rows.facts import RULES, Fact, Node, NotKnown
from onnxserve.analysis.rows.folding import folded
from onnxserve.analysis.rows.place_rules import USES_PLACE, apply_rule
from onnxserve.analysis.rows.sizes import RowsMayMix, Size
from onnxserve.core.errors import quoted
from onnxserve.schemas.onnx_messages import onnx_pb

Attributes = Mapping[str, onnx_pb.AttributeProto]

_TAKE_FILLED_TOKENS = ("Identity", "Flatten", "TfIdfVectorizer")
_SEE_OUTER_VALUES = ("If", "Loop", "Scan")
# Nested loops and functions can multiply a small file into any number of steps.
_MAX_STEPS = 500_000
_OLDEST_OPSET = 7  # Before it, broadcasting followed other rules.


class UnsafeNode(Exception):
    """The message names the node, and says how it may mix rows."""


class Follower:
    def __init__(
        self, model: onnx_pb.ModelProto, refine: Callable[[Node, list[Fact]], list[Fact]]
    ) -> None:
        """`refine` sees each node with its results. It may add to those, or raise RowsMayMix."""
        self._graph = model.graph
        self._refine = refine
        self._functions = {
            (each.domain, each.name, each.overload): each for each in model.functions
        }
        self._opset = _default_opset(model.opset_import)
        self._steps = itertools.count()

    def outputs(self, given: Mapping[str, Fact]) -> dict[str, Fact]:
        """From the facts of the model's inputs. Raises UnsafeNode."""
        try:
            facts = self._follow(self._graph, given)
        except (KeyError, RecursionError):
            raise UnsafeNode("the graph cannot be followed") from None
        return {output.name: fact for output, fact in zip(self._graph.output, facts, strict=True)}

    def _follow(
        self,
        graph: onnx_pb.GraphProto,
        given: Mapping[str, Fact],
        outer: Mapping[str, Fact] | None = None,
        bound: Attributes | None = None,
    ) -> list[Fact]:
        own = {tensor.name: tensor_fact(tensor) for tensor in graph.initializer}
        own |= {
            each.values.name: Fact(tuple(map(Size, each.dims))) for each in graph.sparse_initializer
        }
        facts = ChainMap(own | dict(given), dict(outer or {}))
        self._nodes(graph.node, facts, bound or {})
        if any(facts[output.name].tells_place for output in graph.output):
            raise UnsafeNode(f"an output {USES_PLACE}")
        return [facts[output.name] for output in graph.output]

    def _nodes(
        self, nodes: Iterable[onnx_pb.NodeProto], facts: ChainMap[str, Fact], bound: Attributes
    ) -> None:
        for node in nodes:
            try:
                results = self._node(node, facts, bound)
                facts.update(
                    (name, results[index]) for index, name in enumerate(node.output) if name
                )
            except RowsMayMix as reason:
                raise UnsafeNode(f"{_name(node)} {reason}") from None
            except (LookupError, ValueError, TypeError, ArithmeticError):
                raise UnsafeNode(f"{_name(node)} has a form that its rule does not cover") from None

    def _node(
        self, node: onnx_pb.NodeProto, facts: ChainMap[str, Fact], bound: Attributes
    ) -> list[Fact]:
        identity = next(self._steps)
        if identity > _MAX_STEPS:
            raise RowsMayMix("lies in a graph that is too large to follow")
        inputs = [facts[name] if name else None for name in node.input]
        attributes = {
            each.name: bound[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in bound
        }
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, inputs, attributes)
        domain = "" if node.domain == "ai.onnx" else node.domain
        rule = RULES.get((domain, node.op_type))
        if rule is None or 0 < self._opset < _OLDEST_OPSET:
            raise RowsMayMix("has no rule that shows it to keep rows apart")
        given = [fact for fact in inputs if fact is not None]
        if node.op_type not in _TAKE_FILLED_TOKENS and any(
            each.filler is not None for each in given
        ):
            raise RowsMayMix("takes tokens whose number depends on the other rows")

        def follow_subgraph(graph: onnx_pb.GraphProto, arguments: Sequence[Fact]) -> list[Fact]:
            names = (value.name for value in graph.input)
            return self._follow(graph, dict(zip(names, arguments, strict=True)), facts, bound)

        seen = Node(
            domain,
            node.op_type,
            self._opset,
            inputs,
            node.output,
            attributes,
            identity,
            follow_subgraph,
        )
        try:
            results = [folded(seen, each) for each in apply_rule(rule, seen)]
        except NotKnown:
            if node.op_type in _SEE_OUTER_VALUES or not all(fact.is_shared for fact in given):
                raise
            results = [Fact(None)] * len(node.output)
        return self._refine(seen, [with_bounds(seen, each) for each in results])

    def _call(
        self, function: onnx_pb.FunctionProto, inputs: Sequence[Fact | None], bound: Attributes
    ) -> list[Fact]:
        pairs = itertools.zip_longest(function.input, inputs)
        absent = {
            name for name, fact in itertools.zip_longest(function.input, inputs) if fact is None
        }
        facts = ChainMap({name: fact for name, fact in pairs if fact is not None})
        nodes = [_without(node, absent) for node in function.node] if absent else function.node
        self._nodes(
            nodes, facts, {each.name: each for each in function.attribute_proto} | dict(bound)
        )
        return [facts[name] for name in function.output]


def _without(node: onnx_pb.NodeProto, absent: set[str]) -> onnx_pb.NodeProto:
    copy = onnx_pb.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy


def _default_opset(imports: Iterable[onnx_pb.OperatorSetIdProto]) -> int:
    return next((each.version for each in imports if each.domain in ("", "ai.onnx")), 0)


def _name(node: onnx_pb.NodeProto) -> str:
    return f"node {quoted(node.name)} ({node.op_type})" if node.name else f"a {node.op_type} node"
