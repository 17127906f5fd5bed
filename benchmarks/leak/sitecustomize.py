"""The soak's control. On PYTHONPATH, it makes a worker keep every request's inputs for ever."""

import sys

if "onnxserve.worker" in sys.orig_argv:
    from onnxserve.service import Inference

    _kept = []
    _check = Inference.check

    def _leaking_check(self, inputs):
        _kept.append(inputs)
        _check(self, inputs)

    Inference.check = _leaking_check
