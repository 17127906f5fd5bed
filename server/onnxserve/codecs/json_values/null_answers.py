"""Refuses an answer that rests on a missing value which the model could not do without."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from onnxserve.codecs.json_values.nulls import Gaps
from onnxserve.codecs.json_values.writing import as_ordinary_numbers
from onnxserve.core.element_types import BY_DTYPE
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Stack, Value, first_of
from onnxserve.core.value_types import TensorType, innermost_type
from onnxserve.flow.codec import Decoded
from onnxserve.flow.request import Reply, Request

_ADVICE = "Send a value, or give it a default in the model's config"
_MAX_NAMED_NULLS = 5


def judged(decoded: Decoded, gaps: Sequence[Gaps], signature: Signature) -> Decoded:
    """The same request, which also computes each output that could show NaN, and looks there."""
    wanted = signature.select_outputs(decoded.output_names)
    refuse_hidden(gaps)

    def encode(requests: Sequence[Request], outputs: Mapping[str, Stack]) -> list[Reply]:
        refuse_nan(gaps, {name: first_of(stack) for name, stack in outputs.items()}, signature)
        return write(requests, {name: outputs[name] for name in wanted})

    write = decoded.encode
    computed = with_witnesses(wanted, signature)
    return replace(decoded, output_names=computed, encode=encode, stack=None)


def with_witnesses(wanted: Sequence[str], signature: Signature) -> list[str]:
    """Those outputs, and each other that could show NaN."""
    witnesses = [
        name
        for name, spec in signature.outputs.items()
        if isinstance(tensor := innermost_type(spec.type), TensorType)
        and tensor.element.family == "float"
        and name not in wanted
    ]
    return [*wanted, *witnesses]


def refuse_hidden(gaps: Sequence[Gaps]) -> None:
    for each in gaps:
        for place in each.where(lambda fate: bool(fate.hidden_by)).places[:1].tolist():
            fates = each.spec.nan_fates
            raise InvalidInput(
                f"{each.name(place)} is null, and the model has no answer without it: nothing "
                f"fills it in before its {fates[place % len(fates)].hidden_by} operator. {_ADVICE}"
            )


def refuse_unexpected(gaps: Sequence[Gaps]) -> None:
    """For a request that is passed on with NaN for its nulls, so that no answer can be judged."""
    for each in gaps:
        for place in each.where(lambda fate: not fate.is_expected).places[:1].tolist():
            raise InvalidInput(
                f"{each.name(place)} is null, which a PredictRequest cannot say, and the "
                f"model is not known to take NaN for a missing value. {_ADVICE}"
            )


def refuse_nan(gaps: Sequence[Gaps], outputs: Mapping[str, Value], signature: Signature) -> None:
    for name, value in outputs.items():
        if not (is_nan := _nan_by_row(value)).any():
            continue
        has_rows = name in signature.batched_outputs or _is_map_for_each_row(value)
        # Where both sides have rows, a null answers only for NaN in its own.
        suspects = [
            each.only(is_nan[each.rows()])
            if has_rows and _has_rows(each, len(is_nan), signature)
            else each
            for each in gaps
        ]
        if suspects := [each for each in suspects if each.places.size]:
            first, *others = _first_row_names(suspects)
            also = f" (also null: {', '.join(others)})" if others else ""
            raise InvalidInput(
                f"{first} is null, and the model has no answer without it: "
                f"output {quoted(name)} comes out as NaN{also}. {_ADVICE}"
            )


def _first_row_names(suspects: Sequence[Gaps]) -> list[str]:
    """Nulls that the graph expects are named only where there are no others."""
    unexpected = [each.where(lambda fate: not fate.is_expected) for each in suspects]
    suspects = [each for each in unexpected if each.places.size] or suspects
    row = min(each.rows()[0] for each in suspects)
    names = (each.name(int(at)) for each in suspects for at in each.places[each.rows() == row])
    return list(islice(names, _MAX_NAMED_NULLS))


def _has_rows(gaps: Gaps, row_count: int, signature: Signature) -> bool:
    return gaps.spec.name in signature.batched_inputs and list(gaps.shape[:1]) == [row_count]


def _is_map_for_each_row(value: Value) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _nan_by_row(value: Value) -> Array:
    """Whether there is NaN, for each place along axis 0 or each member."""
    if isinstance(value, list):
        return np.array([_nan_by_row(each).any() for each in value], bool)
    if isinstance(value, dict):
        return np.array([each != each for each in value.values()], bool)
    if value is None or BY_DTYPE[value.dtype].family != "float" or not value.size:
        return np.zeros(0, bool)
    is_nan = np.atleast_1d(np.isnan(as_ordinary_numbers(value)))
    return np.asarray(is_nan.reshape(len(is_nan), -1).any(axis=1))
