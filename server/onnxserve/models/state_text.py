"""Describes a model's state, for metadata and for a person."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from onnxserve.config.model_config import ModelConfig
from onnxserve.config.state_config import BATCH
from onnxserve.core.errors import printable
from onnxserve.scheduling.state_layout import StateLayout, swapped_sizes


def described_state(layout: StateLayout, config: ModelConfig, max_bytes: int) -> dict[str, Any]:
    """For metadata."""
    states = [
        {
            "input": slot.input,
            "output": slot.output,
            "element_type": slot.type.element.name,
            "initial_shape": [
                BATCH if size is None else size
                for size in swapped_sizes(slot.first_shape, slot.swapped_axis)
            ],
            "initial_values": "zeros" if slot.first_values is None else "file",
        }
        for slot in layout.slots
    ]
    controls = [{"input": each.input, "kind": each.kind} for each in layout.controls]
    limits = dataclasses.asdict(config.sequences) | {"max_bytes": max_bytes}
    return {"states": states, "controls": controls, **limits}


def state_lines(state: Mapping[str, Any]) -> list[str]:
    """Of what `described_state` gives, for a person to read."""
    lines = [
        f"state   {each['input']}  {each['element_type']}"
        f"[{', '.join(map(str, each['initial_shape']))}] at first, then from {each['output']}"
        for each in state["states"]
    ]
    lines += [
        f"control {each['input']}  the sequence's {each['kind']}" for each in state["controls"]
    ]
    lines.append(f"sequences expire after {state['idle_timeout_s']:g} s without a request")
    return list(map(printable, lines))
