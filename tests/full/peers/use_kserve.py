"""Drives the demo with kserve's clients, unmodified. Arguments: the HTTP and the gRPC address."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

URL, GRPC_ADDRESS = f"http://{sys.argv[1]}", sys.argv[2]
FLOWERS = np.array([[5.1, 3.5, 1.4, 0.2], [7.2, 3, 6, 2.1]], np.float32)


def requests():
    for is_binary in (True, False):
        tensor = InferInput("measurements", [2, 4], "FP32")
        tensor.set_data_from_numpy(FLOWERS, binary_data=is_binary)
        yield InferRequest("iris", [tensor], request_id="7")


def check(reply):
    assert reply.id == "7"
    assert reply.get_output_by_name("probabilities").as_numpy().argmax(axis=1).tolist() == [0, 2]
    assert "virginica" in str(reply.get_output_by_name("species").as_numpy()[1])


async def main():
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        assert await client.is_model_ready(URL, "iris")
        reply = await client.infer(URL, {"instances": FLOWERS.tolist()}, "iris")
        assert [row["species"] for row in reply["predictions"]] == ["setosa", "virginica"]
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(URL) and await client.is_server_ready(URL)
        assert await client.is_model_ready(URL, "iris") and not await client.is_model_ready(
            URL, "no"
        )
        for request in requests():
            check(await client.infer(URL, request, "iris"))
    async with InferenceGRPCClient(GRPC_ADDRESS) as client:
        assert await client.is_server_live() and await client.is_server_ready()
        assert await client.is_model_ready("iris") and not await client.is_model_ready("no")
        for request in requests():
            check(await client.infer(request))


asyncio.run(main())
print("done")
