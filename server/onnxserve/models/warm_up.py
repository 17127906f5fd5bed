"""Runs a model before it serves, and keeps a request that was seen to work."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from onnxserve.analysis.made_up_inputs import (
    MAX_ELEMENTS,
    SEARCH_TIME_S,
    Categories,
    Found,
    count_elements,
    search,
)
from onnxserve.core.errors import LoadFailed, ServeError
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.models.model import Model
from onnxserve.models.triton_warm_up import run_triton_warmups

log = logging.getLogger(__name__)

_MAX_EXAMPLE_ELEMENTS = 100
# A row of categories cannot be written as a short expression, and no other row may work.
_MAX_TABLE_ROW_ELEMENTS = 1024
# Long enough for a provider that compiles its engine in the first run.
_SAMPLE_TIMEOUT_S = 600.0


class ConfigValues(NamedTuple):
    """A config's values are plain JSON. The worker hands down that dialect's way with them."""

    read_sample: Callable[[Any, Signature, Categories], dict[str, Value]]
    read_defaults: Callable[[Signature], dict[str, Value]]
    # From inputs and their outputs to a request that a person can paste.
    write_example: Callable[[Signature, Mapping[str, Value], Mapping[str, Value]], str]


async def run_samples(model: Model, values: ConfigValues, session_count: int) -> bool:
    """Those of the config. Returns whether any ran. Raises LoadFailed."""
    signature, config = model.info.signature, model.info.config
    has_run = await run_triton_warmups(model, session_count)
    for number, sample in enumerate(config.samples, 1):
        try:
            inputs = await asyncio.to_thread(
                values.read_sample, sample, signature, model.info.categories
            )
            outputs = await _run_everywhere(model, inputs, session_count, _SAMPLE_TIMEOUT_S)
            model.example_body = model.example_body or _example(model, values, inputs, outputs)
        except ServeError as error:
            raise LoadFailed(f"sample {number} failed: {error}") from None
    return has_run or bool(config.samples)


async def warm_up(model: Model, values: ConfigValues, session_count: int) -> None:
    has_run = await run_samples(model, values, session_count)
    if not model.info.config.samples:
        try:
            found = await _search(model, model.info.categories, MAX_ELEMENTS)
            if session_count > 1:
                await _run_everywhere(model, found.inputs, session_count, SEARCH_TIME_S)
            model.example_body = _example(model, values, found.inputs, found.outputs)
        except Exception as error:  # Whatever it is, real input may still work.
            if not has_run:
                model.warm_up_doubt = f"made-up input fails, so give it `samples` ({error})"
            log.debug("model '%s' was not warmed up: %s", model.info.name, error)


async def public_example_body(model: Model, values: ConfigValues) -> str | None:
    """Warm-up's, if callers may see what it holds. Otherwise one is made up without that."""
    info, config = model.info, model.info.config
    categories = info.published_categories
    is_public = "samples" in config.publish if config.samples else categories == info.categories
    if is_public or not config.warmup:
        return model.example_body
    try:
        # A larger input is too long to show, so it is not worth a run.
        found = await _search(model, categories, _max_example_elements(model))
        return _example(model, values, found.inputs, found.outputs)
    except Exception as error:  # Whatever it is, the model has warmed up.
        log.debug("model '%s' has no example for callers: %s", info.name, error)
        return None


async def _search(model: Model, categories: Categories, max_elements: int) -> Found:
    """The model's info keeps what is found."""
    found = await search(model.info.signature, categories, model.run_own, max_elements)
    is_public = categories == model.info.published_categories
    model.info = replace(model.info, made_up_shapes=found.shapes, public_made_up_works=is_public)
    return found


async def _run_everywhere(
    model: Model, inputs: dict[str, Value], session_count: int, timeout_s: float
) -> dict[str, Value]:
    model.info.signature.check_inputs(inputs)
    # Runs that start together take different slots, and so reach every session.
    results = await asyncio.gather(
        *(model.run_own(inputs, timeout_s) for _ in range(session_count))
    )
    return results[0]


def _example(
    model: Model, values: ConfigValues, inputs: dict[str, Value], outputs: dict[str, Value]
) -> str | None:
    """The request for a run, if it is short."""
    if count_elements(inputs.values()) > _max_example_elements(model):
        return None
    return values.write_example(model.info.signature, inputs, outputs)


def _max_example_elements(model: Model) -> int:
    return _MAX_TABLE_ROW_ELEMENTS if model.info.categories else _MAX_EXAMPLE_ELEMENTS
