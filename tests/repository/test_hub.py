"""`hf://` against a hub on loopback that fails on one of the files beside the model."""

import http.server
import threading

import pytest

from support.server import run_cli
from support.text_models import put_text_model


@pytest.mark.parametrize(("status", "exit_status"), [(404, 0), (400, 1)])
def test_only_a_file_that_is_absent_may_be_done_without(tmp_path, status, exit_status):
    folder = put_text_model(tmp_path / "m")

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            content = (folder / name).read_bytes() if (folder / name).is_file() else b""
            self.send_response(200 if content else status if name == "modules.json" else 404)
            self.send_header("x-repo-commit", "a" * 40)
            self.send_header("etag", f'"{len(content)}"')
            self.send_header("content-length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,)).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        try:
            result = run_cli("check", "hf://org/m", env=env)
        finally:
            hub.shutdown()
    assert result.returncode == exit_status, result.stderr
    assert ("cannot download modules.json" in result.stderr) == bool(exit_status)
