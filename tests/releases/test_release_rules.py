"""What needs no server: the file's forms, the routing key's hash, and what breaks callers."""

import argparse
import re
from collections import Counter

import numpy as np
import pytest

from onnxserve.cli.release import _edited, _rolled_back
from onnxserve.config.release import Release
from onnxserve.control.interface import Interface, Port, breaking_changes
from onnxserve.control.messages import Role
from onnxserve.core.errors import CommandFailed
from onnxserve.flow.differences import between_outputs, between_replies
from onnxserve.models.routing import Routing
from onnxserve.repository.layout import Place
from onnxserve.repository.release_files import NO_FILE, read_release_file, write_release_file
from support.folders import write
from support.server import ROOT

KEYS = [b"user-%d" % number for number in range(5000)]


def read(folder, content):
    write(folder / "release.yaml", content)
    return read_release_file(Place("m", folder, True), NO_FILE)


def test_the_example_in_the_docs(tmp_path):
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/releases.md").read_text(), re.S)[1]
    expected = Release({"stable": 1, "canary": 2}, {1: 90, 2: 10}, 3)
    for content in (text, text.replace("\n", "\r\n").encode("utf-16"), text.encode("utf-8-sig")):
        assert read(tmp_path, content).release == expected


def test_other_ways_to_write_it(tmp_path):
    text = "versionLabels: {stable: '1'}\ntraffic:\n  '1': 99.5%\n  2: 0.5\n  3: 0\nshadow:\n"
    assert read(tmp_path, text).release == Release({"stable": 1}, {1: 99.5, 2: 0.5, 3: 0})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("traffic: {2: 10}", "add up to 10; expected 100"),
        ("traffic: {1: 0.9, 2: 0.1}", "add up to 1; expected 100"),
        ("traffic: {1: 110, 2: -10}", "traffic.1 is 110; expected a percentage"),
        ("traffic: {1: .nan}", "expected a percentage"),
        ("traffic: {1: 50, '1': 50}", "version 1 twice"),
        ("traffic: {1:90, 2:10}", "a key of traffic is '1:90'"),
        ("traffic: {stable: 100}", "a key of traffic is 'stable'; expected a version"),
        ("traffic: 2", "expected a mapping such as {1: 90, 2: 10}"),
        ("traffic: {1: 100}\nshadow: 1", "cannot both be the shadow and have traffic"),
        ("shadow: true", "shadow is true; expected a version"),
        ("shadow: 1.5", "shadow is 1.5; expected a version"),
        ("version_labels: {2: 1}", "a label is 2; expected a letter"),
        ("labels: {stable: 1}", "unknown key 'labels'"),
        ("\n", "it is empty"),
        ("trafic: {stable: 100}", "unknown key 'trafic'"),
        ("weights:\n  1: 90\n  2: 10", "unknown key 'weights'"),
        ("name: m\nnotes: new\nshadow: 2", "unknown key 'name'"),
        ("- 1", "expected a mapping with any of the keys"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, problem):
    found = read(tmp_path, text)
    assert found.release is None
    assert found.problem.startswith("release.yaml: ") and problem in found.problem


@pytest.mark.parametrize(
    "content",
    [
        "version: 1.2.0",
        "name: spam\ndate: 2024-05-01 12:30:00\nlabels: [ham, spam]",
        "apiVersion: v1\nkind: Service\nmetadata:\n  labels: {{ .Values.labels }}\n---\nkind: Pod",
        "- version: 2.0\n  notes: it takes more traffic\n" * 2000,
        "author: Zo\xeb".encode("latin-1"),
    ],
    ids=["version", "metadata", "template", "long", "latin-1"],
)
def test_another_programs_file_is_no_release_unless_it_overwrites_one(tmp_path, content):
    earlier = read(tmp_path, "traffic: {1: 100}")
    found = read(tmp_path, content)
    assert (found.release, found.problem, found.is_foreign) == (Release(), "", True)
    assert read_release_file(Place("m", tmp_path, True), earlier).release is None


@pytest.mark.parametrize(
    "release", [Release(), Release({"null": 1, "true": 2, "on": 3}, {1: 99.99999, 2: 1e-5}, 4)]
)
def test_what_is_written_is_read_back(tmp_path, release):
    place = Place("m", tmp_path, True)
    write_release_file(place, NO_FILE, release)
    assert read_release_file(place, NO_FILE).release == release
    assert [each.name for each in tmp_path.iterdir()] == ["release.yaml"]


def assigned(shares):
    routing = Routing("spam", {version: Role(share) for version, share in shares.items()})
    return [int(routing.version_of_key(key)) for key in KEYS]


def moves(before, after):
    pairs = zip(assigned(before), assigned(after), strict=True)
    return Counter(pair for pair in pairs if pair[0] != pair[1])


def test_keys_follow_the_shares_and_keep_their_versions_for_good():
    versions = assigned({1: 50, 2: 30, 3: 20})
    assert "".join(map(str, versions[:24])) == "331111111311322331113221"
    for version, share in ((1, 0.5), (2, 0.3), (3, 0.2)):
        assert versions.count(version) / len(KEYS) == pytest.approx(share, abs=0.02)


def test_few_keys_move():
    raised = moves({1: 90, 2: 10}, {1: 75, 2: 25})
    assert raised.keys() == {(1, 2)}
    assert raised.total() / len(KEYS) == pytest.approx(0.15, abs=0.02)
    assert moves({1: 50, 2: 50}, {1: 45, 2: 45, 3: 10}).keys() == {(1, 3), (2, 3)}
    assert moves({1: 80, 2: 10, 3: 10}, {1: 70, 2: 10, 3: 20}).total() / len(KEYS) < 0.2


def port(kind="float32", shape=(None, 4), **more):
    return Port(f"{kind}{list(shape or '')}", kind, shape, **more)


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ({"inputs": {"x": port()}}, {"inputs": {"x": port(shape=(None, None))}}, []),
        ({"inputs": {"x": port()}}, {"inputs": {"z": port()}, "aliases": {"x": "z"}}, []),
        ({}, {"inputs": {"z": port(is_optional=True)}, "outputs": {"y": port()}}, []),
        ({"outputs": {"y": port()}}, {"outputs": {"y": port(shape=(None, None))}}, []),
        ({"inputs": {"x": port()}}, {"inputs": {"z": port()}}, ["'x' is gone", "'z' is new"]),
        ({"inputs": {"x": port()}}, {"inputs": {"x": port(shape=(1, 4))}}, ["is float32[1, 4]"]),
        ({"inputs": {"x": port()}}, {"inputs": {"x": port("float64")}}, ["is float64"]),
        ({"inputs": {"x": port(is_optional=True)}}, {"inputs": {"x": port()}}, ["optional"]),
        (
            {"inputs": {"x": port(features=("a", "b"))}},
            {"inputs": {"x": port(features=("b", "a"))}},
            ["had the features 'a', 'b', and has 'b', 'a'"],
        ),
        ({"outputs": {"y": port()}}, {"outputs": {"y": port(shape=(None, 5))}}, ["output 'y' was"]),
        ({"task": "rerank"}, {"has_state": True, "max_rows": 8}, ["task", "state", "max_batch"]),
    ],
)
def test_what_breaks_callers(old, new, changes):
    found = breaking_changes(Interface(**old), Interface(**new))
    assert all(words in change for words, change in zip(changes, found, strict=True))


@pytest.mark.parametrize(
    ("one", "other", "differs", "largest"),
    [
        ([1000.0, 0.0], [1000.0, 0.0625], False, 0.0625),
        ([1.0, 0.0], [1.0, 0.0625], True, 0.0625),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], False, 0),
        ([np.nan, 1.0], [0.0, 1.0], True, 0),
        ([2**62], [2**62 + 1], True, None),
        (["a"], ["a"], False, None),
        (["1"], [1], True, None),
        ([1.0], [1.0, 1.0], True, None),
    ],
)
def test_how_outputs_differ(one, other, differs, largest):
    found = between_outputs({"y": np.array(one)}, {"y": np.array(other), "new": np.zeros(1)})
    assert found == (["y"] * differs, largest)


def test_how_replies_differ():
    reply = b'{"id": "%b", "results": [{"label": "%b", "score": %b}]}'
    first = reply % (b"1", b"cat", b"0.5")
    assert between_replies(first, reply % (b"2", b"cat", b"0.5")) == ([], 0)
    assert between_replies(first, reply % (b"1", b"cat", b"0.75")) == (["reply"], 0.25)
    assert between_replies(first, reply % (b"1", b"dog", b"0.5")) == (["reply"], 0)


@pytest.mark.parametrize(
    ("shares", "wanted", "traffic", "labels"),
    [
        ({4: 100}, "previous", {2: 100}, {"old": 1, "new": 2}),
        ({1: 60, 2: 30, 4: 10}, "previous", {1: 70, 2: 30}, {"old": 1, "new": 1}),
        ({2: 50, 4: 50}, "1", {1: 100}, {"old": 1, "new": 1}),
    ],
)
def test_a_rollback_passes_over_a_version_that_failed(shares, wanted, traffic, labels):
    states = {1: "ready", 2: "unloaded", 3: "failed", 4: "ready"}
    versions = [
        {"version": str(at), "state": state, "traffic": shares.get(at, 0), "is_shadow": False}
        for at, state in states.items()
    ]
    status = {"in_force": Release({"old": 1, "new": 4}).as_json(), "versions": versions}
    assert _rolled_back(status, wanted) == Release(labels).as_json() | {"traffic": traffic}


def test_a_shadow_that_gets_traffic_is_promoted():
    flags = argparse.Namespace(traffic=["1=90,2=10"], label=None, shadow=None)
    assert _edited(Release(shadow=2).as_json(), flags)["shadow"] is None
    flags.traffic = ["1=50,1=50"]
    with pytest.raises(CommandFailed, match="twice"):
        _edited(Release().as_json(), flags)
