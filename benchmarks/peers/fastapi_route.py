"""The route that people write by hand: FastAPI around a session, run in a thread.

It checks nothing, uses no pydantic model and parses with orjson, all to its advantage.
Usage: fastapi_route.py PORT NAME=FILE ...
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import orjson
import uvicorn
from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from tokenizers import Tokenizer

_DTYPES = {"FP32": np.float32, "INT64": np.int64}

app = FastAPI()
sessions, tokenizers = {}, {}


@app.post("/v2/models/{name}/infer")
async def infer(name: str, request: Request) -> Response:
    body = await request.body()
    json_bytes = start = int(request.headers.get("inference-header-content-length", len(body)))
    message, feed = orjson.loads(body[:json_bytes]), {}
    for tensor in message["inputs"]:
        dtype = _DTYPES[tensor["datatype"]]
        if "data" in tensor:
            flat = np.array(tensor["data"], dtype)
        else:
            end = start + tensor["parameters"]["binary_data_size"]
            flat, start = np.frombuffer(memoryview(body)[start:end], dtype), end
        feed[tensor["name"]] = flat.reshape(tensor["shape"])
    (output,) = await run_in_threadpool(sessions[name].run, None, feed)
    described = {"name": "output", "shape": output.shape, "datatype": "FP32"}
    if json_bytes < len(body):
        described["parameters"] = {"binary_data_size": output.nbytes}
        reply = {"id": message.get("id"), "outputs": [described]}
        return Response(orjson.dumps(reply) + output.tobytes())
    reply = {"id": message.get("id"), "outputs": [described | {"data": output.ravel()}]}
    return Response(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY))


def embed(name: str, text: str) -> np.ndarray:
    ids = np.array([tokenizers[name].encode(text).ids])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    mean = sessions[name].run(None, feed)[0][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


@app.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    body = orjson.loads(await request.body())
    reply = {"data": [{"embedding": await run_in_threadpool(embed, body["model"], body["input"])}]}
    return Response(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY))


@app.get("/v2/health/ready")
async def ready() -> None:
    pass


if __name__ == "__main__":
    # On one core, the usual forty threads only take the caches from each other.
    app.router.on_startup.append(
        lambda: setattr(current_default_thread_limiter(), "total_tokens", 1)
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name, path in (each.split("=") for each in sys.argv[2:]):
        sessions[name] = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        if (tokenizer_file := Path(path).with_name("tokenizer.json")).exists():
            tokenizers[name] = Tokenizer.from_file(str(tokenizer_file))
            tokenizers[name].no_padding()
    uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
