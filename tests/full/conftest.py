import sys

import pytest

from support.programs import install, uv
from support.server import ROOT


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def beside_tritonclient(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("tritonclient"), wheel, "tritonclient[grpc,http]")


@pytest.fixture(scope="session")
def beside_kserve(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("kserve"), wheel, "kserve")
