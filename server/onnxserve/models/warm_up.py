"""Runs a model before it serves, and keeps a request that was seen to work."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from onnxserve.analysis.made_up_inputs import Categories, made_up_inputs, with_categories
from onnxserve.core.errors import LoadFailed, ServeError
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.models.model import Model

log = logging.getLogger(__name__)

_MADE_UP_TIMEOUT_S = 2.0
# A larger input is too long to show, so it is not worth a run.
_MAX_TRIED_ELEMENTS = 100
# Long enough for a provider that compiles its engine in the first run.
_SAMPLE_TIMEOUT_S = 600.0


class ConfigValues(NamedTuple):
    """A config's values are plain JSON. The worker hands down that dialect's way with them."""

    read_sample: Callable[[Any, Signature, Categories], dict[str, Value]]
    read_defaults: Callable[[Signature], dict[str, Value]]
    # From inputs and their outputs to a request that a person can paste, if it is short.
    write_example: Callable[[Signature, Mapping[str, Value], Mapping[str, Value]], str | None]


async def warm_up(model: Model, values: ConfigValues, session_count: int) -> None:
    signature, config = model.info.signature, model.info.config
    for number, sample in enumerate(config.samples, 1):
        try:
            inputs = await asyncio.to_thread(
                values.read_sample, sample, signature, model.info.categories
            )
            body = await _try(model, values, inputs, session_count, _SAMPLE_TIMEOUT_S)
            model.example_body = model.example_body or body
        except ServeError as error:
            raise LoadFailed(f"sample {number} failed: {error}") from None
    if not config.samples:
        try:
            inputs = with_categories(made_up_inputs(signature), model.info.categories)
            model.example_body = await _try(
                model, values, inputs, session_count, _MADE_UP_TIMEOUT_S
            )
        except Exception as error:  # Whatever it is, real input may still work.
            model.warm_up_doubt = f"made-up input fails, so give it `samples` ({error})"
            log.debug("model '%s' was not warmed up: %s", model.info.name, error)


async def public_example_body(model: Model, values: ConfigValues) -> str | None:
    """Warm-up's, if callers may see what it holds. Otherwise one is made up without that."""
    info, config = model.info, model.info.config
    categories = info.categories if "categories" in config.publish else {}
    is_public = "samples" in config.publish if config.samples else categories == info.categories
    if is_public or not config.warmup:
        return model.example_body
    try:
        inputs = with_categories(made_up_inputs(info.signature, _MAX_TRIED_ELEMENTS), categories)
        return await _try(model, values, inputs, 1, _MADE_UP_TIMEOUT_S)
    except Exception as error:  # Whatever it is, the model has warmed up.
        log.debug("model '%s' has no example for callers: %s", info.name, error)
        return None


async def _try(
    model: Model,
    values: ConfigValues,
    inputs: dict[str, Value],
    session_count: int,
    timeout_s: float,
) -> str | None:
    """Returns the request that it ran, if that is short."""
    signature = model.info.signature
    signature.check_inputs(inputs)
    # Runs that start together take different slots, and so reach every session.
    results = await asyncio.gather(
        *(model.run_own(inputs, timeout_s) for _ in range(session_count))
    )
    return values.write_example(signature, inputs, results[0])
