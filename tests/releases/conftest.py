import pytest

from support.folders import WITH_ADMIN
from support.server import Server


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("releases")


@pytest.fixture(scope="session")
def releasing(repository):
    """Each test adds a model of its own."""
    flags = (WITH_ADMIN, "--poll-interval=0.25", "--workers=2", "--allow-python")
    with Server("--demo", f"--model-repository={repository}", *flags) as server:
        yield server
