"""A model for Triton's Python backend, which runs each batch that it is handed in one go."""

import json
import os
import sys

# The backend's interpreter ignores PYTHONPATH.
sys.path.insert(0, os.environ["PEER_PACKAGES"])

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(
            config["parameters"]["path"]["string_value"], options, ["CPUExecutionProvider"]
        )
        self.output_name = config["output"][0]["name"]

    def execute(self, requests):
        feeds = [
            {each.name(): each.as_numpy() for each in request.inputs()} for request in requests
        ]
        if len(feeds) == 1:
            shares = self.session.run(None, feeds[0])
        else:
            merged = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
            (output,), shares, start = self.session.run(None, merged), [], 0
            for feed in feeds:
                rows = len(next(iter(feed.values())))
                shares.append(output[start : start + rows])
                start += rows
        return [triton.InferenceResponse([triton.Tensor(self.output_name, own)]) for own in shares]
