"""Replays each fuzz target's seeds, and every input that once broke it."""

from pathlib import Path

import pytest

from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_only_allowed_errors_are_raised(name):
    run, seeds = TARGETS[name]
    for seed in seeds:
        run.__wrapped__(seed)  # A seed is valid, so it raises nothing at all.
    for find in Path(__file__).parent.glob(f"finds/{name}-*"):
        run(find.read_bytes())
