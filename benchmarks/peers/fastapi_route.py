"""The route that people write by hand: FastAPI around a session, run in a thread.

It checks nothing and uses no pydantic model, both to its advantage.
"""

import argparse
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from workloads import one_thread_session


def make_app(model: Path) -> FastAPI:
    session = one_thread_session(model)
    output_names = [output.name for output in session.get_outputs()]
    app = FastAPI()

    @app.post("/score")
    async def score(request: Request) -> JSONResponse:
        feed = {
            name: np.array(tensor["floatData"], np.float32).reshape(tensor["dims"])
            for name, tensor in (await request.json())["inputs"].items()
        }
        arrays = await run_in_threadpool(session.run, output_names, feed)
        outputs = {
            name: {"dims": array.shape, "dataType": 1, "floatData": array.ravel().tolist()}
            for name, array in zip(output_names, arrays, strict=True)
        }
        return JSONResponse({"outputs": outputs})

    @app.get("/v2/health/ready")
    async def ready() -> None:
        pass

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("--http-port", type=int, required=True)
    arguments = parser.parse_args()
    uvicorn.run(make_app(arguments.model), port=arguments.http_port, log_level="warning")
