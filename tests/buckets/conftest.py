import pytest

from support.mock_cloud import running_cloud, variables_without_a_cloud


@pytest.fixture(scope="module", autouse=True)
def shared_cloud(tmp_path_factory):
    """Every test's variables lead here, so that none can reach a real cloud or its metadata."""
    with running_cloud() as cloud, pytest.MonkeyPatch.context() as patch:
        variables_without_a_cloud(patch, tmp_path_factory.mktemp("home"), cloud.url)
        yield cloud
        assert not [each for each in cloud.strays if "/no-such-bucket" not in each]


@pytest.fixture
def cloud(shared_cloud):
    yield shared_cloud
    shared_cloud.faults = {}
    for gate in shared_cloud.gates.values():
        gate.set()
    shared_cloud.gates = {}
