"""A model for Triton's Python backend, which runs each batch that it is handed in one go."""

import json
import os
import sys

# The backend's interpreter ignores PYTHONPATH.
sys.path.insert(0, os.environ["PEER_PACKAGES"])

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

_decode = np.frompyfunc(bytes.decode, 1, 1)


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        name, settings = "CPUExecutionProvider", {}
        if os.environ["PEER_PROVIDER"] == "cuda":
            onnxruntime.preload_dlls()
            name, settings = "CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}
        path = config["parameters"]["path"]["string_value"]
        self.session = onnxruntime.InferenceSession(path, options, [(name, settings)])
        if name not in self.session.get_providers():
            raise RuntimeError(f"{name} did not start")
        self.output_names = [each["name"] for each in config["output"]]
        self.text_names = [
            each["name"] for each in config["input"] if each["data_type"] == "TYPE_STRING"
        ]

    def execute(self, requests):
        feeds = [
            {each.name(): each.as_numpy() for each in request.inputs()} for request in requests
        ]
        if len(feeds) == 1:
            return [self.response(self.run(feeds[0]))]
        outputs = self.run(
            {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        )
        responses, start = [], 0
        for feed in feeds:
            end = start + len(next(iter(feed.values())))
            responses.append(self.response([each[start:end] for each in outputs]))
            start = end
        return responses

    def run(self, feed):
        for name in self.text_names:  # Triton gives bytes, and onnxruntime takes str.
            feed[name] = _decode(feed[name])
        return self.session.run(self.output_names, feed)

    def response(self, outputs):
        return triton.InferenceResponse(list(map(triton.Tensor, self.output_names, outputs)))
