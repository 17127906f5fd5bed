"""`/ping` and `/invocations`, outside the image."""

import json

import numpy as np

from support import zoo


def test_every_dialect_reaches_the_default_model(start_server, tmp_path):
    model = zoo.save(zoo.matmul(2, fill=1), tmp_path / "m.onnx")
    server = start_server(model, "--demo", "--default-model=m", "--api-key=k")
    assert [server.http.get("/ping").status_code, server.http.post("/invocations").status_code] == [
        200,
        401,
    ]

    def invoke(body, content_type="application/json"):
        headers = {"authorization": "Bearer k", "content-type": content_type}
        return server.http.post("/invocations", content=body, headers=headers)

    tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32"}
    assert invoke('{"instances": [[1, 2]]}').json() == {"predictions": [[3, 3]]}
    assert invoke('{"inputs": {"x": {"floatData": [1, 2]}}}').json()["outputs"]["y"][
        "floatData"
    ] == [3, 3]
    assert invoke(json.dumps({"inputs": [tensor | {"data": [1, 2]}]})).json()["outputs"][0][
        "data"
    ] == [3, 3]

    tensor["parameters"] = {"binary_data_size": 8}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    media_type = "application/vnd.sagemaker-triton.binary+json;json-header-size="
    reply = invoke(text + np.float32([1, 2]).tobytes(), f"{media_type}{len(text)}")
    json_bytes = int(reply.headers["content-type"].removeprefix(media_type))
    assert reply.content[json_bytes:] == np.float32([3, 3]).tobytes()
