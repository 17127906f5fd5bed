"""A model.py in Triton's form: a class `TritonPythonModel`."""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import numpy as np

from onnxserve.config.model_config import ModelConfig, TritonTensor
from onnxserve.control.messages import Build
from onnxserve.core.element_types import BY_DTYPE, STRING
from onnxserve.core.errors import InvalidInput, LoadFailed, ModelFailed, quoted, quoted_list
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, as_strings
from onnxserve.core.value_types import TensorType, describe_value
from onnxserve.models.declared import declared_signature
from onnxserve.models.python import triton_utils as utils
from onnxserve.models.python.failures import failure_of
from onnxserve.models.python.other_models import OtherModels
from onnxserve.models.python.stand_in import DETAILS, CallOptions
from onnxserve.models.python.values import tensor_of
from onnxserve.models.python.work import Code, Execution, Outcome, Work

log = logging.getLogger(__name__)

# The fields that Triton fills in, and that models read.
_TENSOR_DEFAULTS = {"data_type": "TYPE_INVALID", "dims": [], "is_shape_tensor": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "input": _TENSOR_DEFAULTS
    | {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False},
    "output": _TENSOR_DEFAULTS | {"label_filename": ""},
}


class TritonCode(Code):
    interface = "triton"

    def __init__(
        self,
        model_class: type,
        build: Build,
        model_folder: Path,
        others: OtherModels,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """It raises whatever the model's own code does."""
        self._name, self._others, self._loop = build.name, others, loop
        self._execution: Execution | None = None
        self._doubted: set[str] = set()
        utils._start_call = self._start_call
        if not hasattr(model_class, "execute"):
            raise LoadFailed("its TritonPythonModel has no `execute`")
        self.config, document = build.config, _document(build)
        if complete := getattr(model_class, "auto_complete_config", None):
            given = utils.ModelConfig(json.dumps(document))
            document = _with_defaults((complete(given) or given).as_dict())
            self.config = _completed(self.config, document)
        config = self.config
        self.signature: Signature = declared_signature(config)
        if "dynamic_batching" in document and config.batching.mode != "off":
            self.max_rows = config.max_batch_size
        self._model = model_class()
        if initialize := getattr(self._model, "initialize", None):
            arguments = {
                "model_config": json.dumps(document),
                "model_instance_kind": "GPU" if config.is_on_gpu else "CPU",
                "model_instance_name": f"{build.name}_0",
                "model_instance_device_id": str(min(config.pool.device_ids, default=0)),
                "model_repository": str(model_folder),
                "model_version": str(build.version),
                "model_name": build.name,
            }
            initialize(arguments)

    def run(self, execution: Execution, inputs: list[dict[str, Array]]) -> Sequence[Outcome]:
        self._execution, members = execution, execution.members
        try:
            responses = self._model.execute(list(map(self._request, members, inputs)))
            if inspect.isawaitable(responses):
                responses = self._loop.run_until_complete(responses)
            if not isinstance(responses, list) or len(responses) != len(members):
                raise ModelFailed("execute must return a list with a response for each request")
            return list(map(self._outcome, members, responses))
        except BaseException as error:  # `sys.exit` too.
            # Such a message is meant for the caller, but in a batch nothing says for which.
            if len(members) == 1 and isinstance(error, utils.TritonModelException):
                return [ModelFailed(str(error))]
            if len(members) > 1 and isinstance(error, InvalidInput):
                error = RuntimeError(f"a request of this batch is invalid: {error}")
            return [failure_of(error, self._name)] * len(members)

    def close(self) -> None:
        try:
            getattr(self._model, "finalize", lambda: None)()
        except BaseException as error:
            failure_of(error, self._name)

    def _request(
        self, member: tuple[Work, int], inputs: dict[str, Array]
    ) -> utils.InferenceRequest:
        details = inputs.pop(DETAILS, ("", "{}"))
        tensors = list(map(utils.Tensor._holding, inputs, inputs.values()))
        request = utils.InferenceRequest(details[0], 0, tensors, member[0].output_names, self._name)
        request._parameters, request._member = details[1], member
        return request

    def _outcome(self, member: tuple[Work, int], response: Any) -> Outcome:
        """As in Triton, an output may be left out, and is sent whatever its config says."""
        if not isinstance(response, utils.InferenceResponse):
            return ModelFailed(f"execute gave {type(response).__name__} for an InferenceResponse")
        if error := response.error():
            return utils._as_served(error)
        given = {tensor._name: tensor._array for tensor in response.output_tensors()}
        wanted = member[0].output_names
        try:
            outputs = {name: self._output(name, given[name]) for name in wanted if name in given}
        except ModelFailed as failure:
            return failure
        return outputs or ModelFailed(
            f"execute gave {quoted_list(given)}, and none of {quoted_list(wanted)}"
        )

    def _output(self, name: str, array: Array) -> Array:
        if array.dtype not in BY_DTYPE:
            array, _ = tensor_of(array, f"output {quoted(name)}")
        elif array.dtype.hasobject:
            with contextlib.suppress(InvalidInput):  # What is no text stays bytes.
                array = as_strings(array, STRING, "")
        declared = cast(TensorType, self.signature.outputs[name].type)
        fits = array.dtype == declared.element.dtype and declared.admits(array.shape)
        if not fits and name not in self._doubted:
            self._doubted.add(name)
            log.warning(
                "model '%s': its output %s is %s, and its config says %s",
                *(self._name, quoted(name), describe_value(array), declared),
            )
        return array

    def _start_call(self, request: utils.InferenceRequest) -> Future[Any]:
        if request.correlation_id() or request.flags():
            raise utils._missing("sequences in calls to other models")
        if not request._model_name:
            raise TypeError("an InferenceRequest needs a model_name")
        version = str(request._model_version) if request._model_version > 0 else ""
        options = CallOptions(
            *(str(request._model_name), version, [*dict.fromkeys(map(str, request._output_names))]),
            *(str(request.request_id()), json.loads(request.parameters())),
        )
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        return self._others.call(self._execution, options, inputs, request.timeout() / 1e6)


def _document(build: Build) -> dict[str, Any]:
    config = build.config
    kind = "KIND_GPU" if config.is_on_gpu else "KIND_CPU"
    usual = {"platform": "", "backend": "python", "max_batch_size": 0, "parameters": {}}
    document: dict[str, Any] = usual | {"instance_group": [{}], **config.triton_document}
    document["instance_group"] = [
        {"name": build.name, "kind": kind, "count": 1, "gpus": []} | each
        for each in document["instance_group"]
    ]
    return _with_defaults(document | {"name": build.name})


def _with_defaults(document: Mapping[str, Any]) -> dict[str, Any]:
    return dict(document) | {
        side: [defaults | each for each in document.get(side, ())]
        for side, defaults in _DEFAULTS.items()
    }


def _completed(config: ModelConfig, document: Mapping[str, Any]) -> ModelConfig:
    def tensors(side: str, known: Mapping[str, TritonTensor]) -> dict[str, TritonTensor]:
        found = {}
        for each in document[side]:
            kind = utils.TRITON_STRING_TO_NUMPY.get(each["data_type"])
            found[str(each["name"])] = dataclasses.replace(
                known.get(each["name"], TritonTensor(())),
                dims=tuple(map(int, each["dims"])),
                element_name=BY_DTYPE[np.dtype(kind)].name if kind else "",
                is_optional=bool(each.get("optional")),
            )
        return found

    sizes = config.triton_batch_sizes
    return dataclasses.replace(
        config,
        max_batch_size=int(document["max_batch_size"]),
        triton_inputs=tensors("input", config.triton_inputs),
        triton_outputs=tensors("output", config.triton_outputs),
        triton_batch_sizes=(sizes or ()) if "dynamic_batching" in document else None,
    )
