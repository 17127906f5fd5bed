"""A model.py in this server's own form: `predict(inputs, models)`, and perhaps `load(folder)`."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from onnxserve.core.element_types import BYTES, STRING
from onnxserve.core.errors import InvalidInput, LoadFailed, ModelFailed, quoted, quoted_list
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, element_of
from onnxserve.core.value_types import TensorType, check_value
from onnxserve.models.python.failures import failure_of
from onnxserve.models.python.other_models import OtherModels, Outputs
from onnxserve.models.python.stand_in import CallOptions
from onnxserve.models.python.values import tensor_of, with_element
from onnxserve.models.python.work import Code, Execution, Outcome


class Models:
    """`models["NAME"](inputs)` gives that model's outputs. An async `predict` awaits them."""

    __slots__ = ("_execution", "_is_async", "_others")

    def __init__(self, others: OtherModels, execution: Execution, is_async: bool) -> None:
        self._others, self._execution, self._is_async = others, execution, is_async

    def __getitem__(self, model: str) -> Callable[..., Any]:
        if not isinstance(model, str) or not model:
            raise TypeError("models[...] takes NAME or NAME/versions/V")
        name, _, version = str(model).partition("/versions/")

        def call(inputs: Mapping[str, Any], outputs: Sequence[str] = ()) -> Any:
            names = [outputs] if isinstance(outputs, str) else outputs
            options = CallOptions(name, version, [*map(str, names)])
            # No variable holds the future, since its error would then hold this frame in a cycle.
            start = functools.partial(self._others.call, self._execution, options, inputs)
            return asyncio.wrap_future(start()) if self._is_async else start().result()

        async def call_async(inputs: Mapping[str, Any], outputs: Sequence[str] = ()) -> Outputs:
            return cast(Outputs, await call(inputs, outputs))

        return call_async if self._is_async else call


class OwnCode(Code):
    interface = "onnxserve"

    def __init__(
        self, module: ModuleType, name: str, signature: Signature, others: OtherModels
    ) -> None:
        self._module, self._name, self._others = module, name, others
        self._predict = module.predict
        self.is_async = inspect.iscoroutinefunction(self._predict)
        self._types = {at: cast(TensorType, it.type) for at, it in signature.outputs.items()}
        self._good_shapes: dict[str, tuple[int, ...]] = {}  # The last of each output.
        try:
            inspect.signature(self._predict).bind("inputs", "models")
        except TypeError:
            raise LoadFailed("its `predict` must take two arguments: inputs and models") from None

    def load(self, folder: Path, loop: asyncio.AbstractEventLoop) -> None:
        """A `load` that the module has only imported, as from joblib, is not the model's."""
        load = getattr(self._module, "load", None)
        file = getattr(getattr(load and inspect.unwrap(load), "__code__", None), "co_filename", "")
        if load and Path(file).is_relative_to(folder) and inspect.isawaitable(it := load(folder)):
            loop.run_until_complete(it)

    def run(self, execution: Execution, inputs: list[dict[str, Array]]) -> Sequence[Outcome]:
        try:
            returned = self._predict(inputs[0], Models(self._others, execution, False))
            return [self._checked(returned, execution)]
        except BaseException as error:  # `sys.exit` too.
            return [failure_of(error, self._name)]

    async def run_async(self, execution: Execution, inputs: dict[str, Array]) -> Outcome:
        try:
            returned = await self._predict(inputs, Models(self._others, execution, True))
            return self._checked(returned, execution)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):  # As a TaskGroup raises.
                error.__traceback__ = None  # It holds the inputs, and the group itself.
                error = error.exceptions[0]
            is_stopped = (
                isinstance(error, asyncio.CancelledError) and not execution.wanted_members()
            )
            return failure_of(error, self._name, is_logged=not is_stopped)

    def _checked(self, returned: Any, execution: Execution) -> dict[str, Array]:
        """Copies, since the code may fill the same arrays for the next request."""
        if not isinstance(returned, Mapping):
            raise ModelFailed(f"predict returned {type(returned).__name__}; expected a dict")
        if returned.keys() != self._types.keys():
            given, declared = quoted_list([*map(str, returned)]), quoted_list(self._types)
            raise ModelFailed(f"predict returned {given}; its outputs are {declared}")
        outputs = {}
        for name, tensor in self._types.items():
            array = returned[name]
            if not (
                type(array) is np.ndarray
                and array.shape == self._good_shapes.get(name)
                and array.dtype == tensor.element.dtype
                and tensor.element.bits
            ):
                array = _as_declared(array, tensor, f"predict's output {quoted(name)}")
                self._good_shapes[name] = array.shape
            outputs[name] = array
        return {name: outputs[name].copy() for name in execution.members[0][0].output_names}


def _as_declared(value: Any, declared: TensorType, label: str) -> Array:
    array, is_plain = tensor_of(value, label)
    array = with_element(array, is_plain, declared.element, label)
    if array.size and {element_of(array), declared.element} == {STRING, BYTES}:
        raise ModelFailed(f"{label} has type {element_of(array).name}; expected {declared}")
    if is_plain and not array.size and declared.shape:  # `[]` cannot show the axes after its own.
        rest = [size if isinstance(size, int) else 0 for size in declared.shape[array.ndim :]]
        array = array.reshape(*array.shape, *rest)
    try:
        check_value(array, declared, label)
    except InvalidInput as error:
        raise ModelFailed(str(error)) from None
    return array
