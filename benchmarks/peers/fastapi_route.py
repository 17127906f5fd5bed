"""The route that people write by hand: FastAPI around a session, run in a thread.

It checks nothing, uses no pydantic model and parses with orjson, all to its advantage.
Usage: fastapi_route.py PORT NAME=FILE ...
"""

import sys

import numpy as np
import onnxruntime
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

_DTYPES = {"FP32": np.float32, "INT64": np.int64}

app = FastAPI()
sessions = {}


@app.post("/v2/models/{name}/infer")
async def infer(name: str, request: Request) -> Response:
    body = await request.body()
    json_bytes = start = int(request.headers.get("inference-header-content-length", len(body)))
    feed = {}
    for tensor in orjson.loads(body[:json_bytes])["inputs"]:
        dtype = _DTYPES[tensor["datatype"]]
        if "data" in tensor:
            flat = np.array(tensor["data"], dtype)
        else:
            end = start + tensor["parameters"]["binary_data_size"]
            flat, start = np.frombuffer(memoryview(body)[start:end], dtype), end
        feed[tensor["name"]] = flat.reshape(tensor["shape"])
    (output,) = await run_in_threadpool(sessions[name].run, None, feed)
    described = {"shape": output.shape, "datatype": "FP32"}
    if json_bytes < len(body):
        return Response(orjson.dumps({"outputs": [described]}) + output.tobytes())
    reply = {"outputs": [described | {"data": output.ravel()}]}
    return Response(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY))


@app.get("/v2/health/ready")
async def ready() -> None:
    pass


if __name__ == "__main__":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name, path in (each.split("=") for each in sys.argv[2:]):
        sessions[name] = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
