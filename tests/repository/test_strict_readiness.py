"""--strict-readiness. tests/deploy has it under the chart's probes."""

import pytest

from support.folders import QUICK_POLL, WITH_ADMIN, put_model, reason, write
from support.server import wait_until
from support.traffic import fill_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("load", ["all", "on-demand"])
def test_only_the_start_counts_also_for_a_worker_that_is_replaced(start_server, tmp_path, load):
    put_model(tmp_path / "m.onnx", 1)
    bad = write(tmp_path / "bad.onnx", "corrupt")
    server = start_server(tmp_path, QUICK_POLL, "--strict-readiness", f"--load={load}")

    def is_ready():
        return server.http.get("/v2/health/ready").is_success

    assert not is_ready() and server.http.get("/v2/health/live").is_success
    assert fill_of(server) == 1
    server.wait_for_log("(--strict-readiness): 'bad'")
    bad.unlink()
    wait_until(is_ready)

    write(bad, "corrupt again")
    wait_until(lambda: reason(server, "bad"))
    server.replace_worker()
    assert set(server.on_fresh_connections("/v2/health/ready")) == {200}


def test_a_server_that_waits_to_be_told_is_ready_with_no_model(start_server, tmp_path):
    flags = ("--strict-readiness", "--model-control-mode=explicit", WITH_ADMIN)
    server = start_server(tmp_path, *flags)
    assert server.http.get("/v2/health/ready").is_success
