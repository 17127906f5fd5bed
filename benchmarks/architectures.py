"""ResNet-50 and BERT-base with random weights, in the operators that exporters use for them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

Inputs = dict[str, np.ndarray]

_TOKENS = 32


class _Graph:
    def __init__(self) -> None:
        self.lines, self.weights, self.random = [], [], np.random.default_rng(0)

    def apply(self, operator: str, *sources: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {operator} ({', '.join(sources)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int, fan_in: float = 1) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) / float(fan_in**0.5))

    def dense(self, source: str, fan_in: int, fan_out: int) -> str:
        product = self.apply("MatMul", source, self.weight(fan_in, fan_out, fan_in=fan_in))
        return self.apply("Add", product, self.weight(fan_out, fan_in=100))

    def save(self, signature: str, output: str, path: Path) -> None:
        text = f"{signature} {{ {' '.join(self.lines)} y = Identity({output}) }}"
        model = parser.parse_model('<ir_version: 10, opset_import: ["": 17]>' + text)
        model.graph.initializer.extend(self.weights)
        onnx.save(model, path)


def _write_resnet50(path: Path, base_width: int, side: int) -> None:
    """With its batch norms folded in."""
    graph = _Graph()
    apply = graph.apply

    def convolve(source: str, fan_in: int, fan_out: int, size: int, stride: int = 1) -> str:
        kernel = graph.weight(fan_out, fan_in, size, size, fan_in=fan_in * size * size)
        operator = f"Conv <pads = {[size // 2] * 4}, strides = {[stride] * 2}>"
        return apply(operator, source, kernel, graph.weight(fan_out, fan_in=100))

    pool = "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>"
    value, width = apply(pool, apply("Relu", convolve("x", 3, base_width, 7, 2))), base_width
    for stage, block_count in enumerate((3, 4, 6, 3)):
        narrow = base_width * 2**stage
        for block in range(block_count):
            stride = 2 if stage and not block else 1
            inner = apply("Relu", convolve(value, width, narrow, 1))
            inner = apply("Relu", convolve(inner, narrow, narrow, 3, stride))
            inner = convolve(inner, narrow, 4 * narrow, 1)
            shortcut = value if block else convolve(value, width, 4 * narrow, 1, stride)
            value, width = apply("Relu", apply("Add", inner, shortcut)), 4 * narrow
    scores = graph.dense(apply("Flatten", apply("GlobalAveragePool", value)), width, 1000)
    graph.save(f"resnet (float[n, 3, {side}, {side}] x) => (float[n, 1000] y)", scores, path)


def _write_bert(path: Path, width: int, layer_count: int) -> None:
    """For one length of text. It gives the pooled vector."""
    graph, head_count = _Graph(), 12
    apply, constant, dense = graph.apply, graph.constant, graph.dense

    def number(value: float) -> str:
        return constant(np.float32(value))

    def normalised(one: str, other: str) -> str:
        scale, bias = constant(np.ones(width, np.float32)), graph.weight(width, fan_in=100)
        return apply("LayerNormalization", apply("Add", one, other), scale, bias)

    def heads(source: str, order: list[int]) -> str:
        shape = constant(np.int64([0, 0, head_count, width // head_count]))
        return apply(
            f"Transpose <perm = {order}>", apply("Reshape", dense(source, width, width), shape)
        )

    words = apply("Gather", graph.weight(30522, width), "input_ids")
    types = apply("Gather", graph.weight(2, width), "token_type_ids")
    value = normalised(apply("Add", words, types), graph.weight(_TOKENS, width))
    mask = apply("Unsqueeze", apply("Cast <to = 1>", "attention_mask"), constant(np.int64([1, 2])))
    penalty = apply("Mul", apply("Sub", number(1), mask), number(-10000))
    for _ in range(layer_count):
        scores = apply("MatMul", heads(value, [0, 2, 1, 3]), heads(value, [0, 2, 3, 1]))
        scores = apply("Add", apply("Div", scores, number((width / head_count) ** 0.5)), penalty)
        mixed = apply("MatMul", apply("Softmax <axis = 3>", scores), heads(value, [0, 2, 1, 3]))
        mixed = apply("Transpose <perm = [0, 2, 1, 3]>", mixed)
        mixed = apply("Reshape", mixed, constant(np.int64([0, 0, width])))
        value = normalised(dense(mixed, width, width), value)
        wide = dense(value, width, 4 * width)
        gate = apply("Add", apply("Erf", apply("Div", wide, number(2**0.5))), number(1))
        wide = apply("Mul", apply("Mul", wide, gate), number(0.5))
        value = normalised(dense(wide, 4 * width, width), value)
    first = apply("Gather <axis = 1>", value, constant(np.int64(0)))
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = ", ".join(f"int64[n, {_TOKENS}] {name}" for name in names)
    pooled = apply("Tanh", dense(first, width, width))
    graph.save(f"bert ({inputs}) => (float[n, {width}] y)", pooled, path)


def _tokens(seed: int) -> Inputs:
    ids = np.random.default_rng(seed).integers(1000, 30000, (1, _TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


def write(name: str, path: Path, is_small: bool) -> tuple[Path, Callable[[int], Inputs]]:
    """The file, and what makes a request of one row from a seed."""
    if name == "bert":
        _write_bert(path, *((24, 2) if is_small else (768, 12)))
        return path, _tokens
    base_width, side = (4, 32) if is_small else (64, 224)
    _write_resnet50(path, base_width, side)
    shape = (1, 3, side, side)

    def image(seed: int) -> Inputs:
        """Each has its own brightness. Plain noise gives nearly the same scores every time."""
        return {"x": np.random.default_rng(seed).standard_normal(shape, np.float32) + seed / 4}

    return path, image
