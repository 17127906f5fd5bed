"""Models with several versions, each of which answers with its own number."""

import numpy as np

from support.folders import ADMIN, put_model, write
from support.server import wait_until
from support.traffic import WIDTH

ROW = {"instances": np.full((1, WIDTH), 1 / WIDTH).tolist()}


def load(server, name):
    return server.http.post(f"/v2/repository/models/{name}/load", headers=ADMIN)


def add_model(server, folder, versions, release=None):
    """It arrives whole."""
    hidden = folder.with_name(f".{folder.name}")
    for version in versions:
        put_model(hidden / f"{version}/model.onnx", version)
    if release:
        write(hidden / "release.yaml", release)
    hidden.rename(folder)
    return load(server, folder.name)


def put_release(server, name, headers=ADMIN, **release):
    return server.http.put(f"/v1/models/{name}/release", json=release, headers=headers)


def status_of(server, name):
    return server.http.get(f"/v1/models/{name}/release/status").json()


def answering(server, model, **headers):
    """The version that a reply names, which must be the one whose weights gave it."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    reply = server.http.post(f"/v1/models/{model}:predict", json=ROW, headers=headers)
    assert reply.status_code == 200, reply.text
    assert reply.json()["predictions"][0][0] == int(reply.headers["x-model-version"])
    return int(reply.headers["x-model-version"])


def compared(server, name, send, count=3):
    """Sends until the shadow has answered or failed so many, since it may drop any."""

    def found():
        send()
        for each in status_of(server, name)["shadow"]:
            if each["same"] + each["different"] + sum(each["errors"].values()) >= count:
                return each

    return wait_until(found, timeout_s=60, pause_s=0.05)
