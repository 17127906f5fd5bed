import pytest

from onnxserve.config.model_config import VersionPolicy
from onnxserve.repository.policy import Load, Unload, next_step

LATEST, ALL = VersionPolicy(), VersionPolicy(latest=None)


@pytest.mark.parametrize(
    ("policy", "present", "serving", "failed", "step"),
    [
        (LATEST, {1: "a", 2: "b"}, {}, [], Load(2)),
        (LATEST, {1: "a", 2: "b"}, {1: "a"}, [], Load(2)),
        (LATEST, {1: "a", 2: "b"}, {1: "a", 2: "b"}, [], Unload(1)),
        (LATEST, {1: "a", 2: "b"}, {1: "a"}, ["b"], None),
        (LATEST, {1: "a", 2: "b"}, {}, ["b"], Load(1)),
        (LATEST, {1: "new"}, {1: "old"}, [], Load(1)),
        (LATEST, {1: "a", 2: "new"}, {2: "old"}, ["new"], None),
        (LATEST, {1: "a"}, {2: "b"}, [], Load(1)),
        (LATEST, {1: "a"}, {2: "b"}, ["a"], None),
        (LATEST, {}, {2: "b"}, [], Unload(2)),
        (ALL, {1: "a", 2: "b"}, {2: "b"}, [], Load(1)),
        (VersionPolicy(specific=(3,)), {1: "a"}, {1: "a"}, [], None),
    ],
)
def test_the_next_step(policy, present, serving, failed, step):
    assert next_step(policy, present, serving, failed) == step


def test_a_shadow_is_loaded_last_and_displaces_nothing():
    present = {1: "a", 2: "b"}
    assert next_step(LATEST, present, {}, [], [2], shadow=2) == Load(1)
    assert next_step(LATEST, present, {1: "a"}, [], [2], shadow=2) == Load(2)
    assert next_step(LATEST, present, present, [], [2], shadow=2) is None
