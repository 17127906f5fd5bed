"""Model folders, and what a server says about them."""

import argparse
from pathlib import Path

from onnxserve.cli import serve
from onnxserve.repository.catalog import Catalog
from onnxserve.repository.sources import resolve_sources
from support import zoo
from support.traffic import WIDTH

QUICK_POLL = "--poll-interval=0.05"
# For a server that has many models and lives long: each look at the disk takes CPU time.
NO_POLL = "--poll-interval=0"
ADMIN = {"authorization": "Bearer admin-secret"}
WITH_ADMIN = "--admin-token=admin-secret"


def model_bytes(fill):
    return zoo.matmul(WIDTH, fill).SerializeToString()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def names_here():
    return sorted(path.name for path in Path().iterdir())


def put_model(path, fill, external=False):
    options = {"save_as_external_data": True, "location": "weights.bin"} if external else {}
    return zoo.save(zoo.matmul(WIDTH, fill), path, **options)


def catalog_of(*arguments):
    """What a server with this command line would look at the disk with."""
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    settings = serve.read_settings(parser.parse_args(list(map(str, arguments))))
    return Catalog(resolve_sources(settings), settings)


def index(server):
    """State and reason, by name and version."""
    entries = server.http.post("/v2/repository/index", headers=ADMIN).json()
    return {(e["name"], int(e["version"])): (e["state"], e.get("reason", "")) for e in entries}


def reason(server, name="m", version=1):
    found = index(server).get((name, version), ("", ""))[1]
    return "" if found == "unloaded" else found


def ready(server):
    return {key for key, (state, _) in index(server).items() if state == "READY"}
