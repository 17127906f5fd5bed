"""On a server's PYTHONPATH, it takes all counting out of the way of a request."""

import sys

if "onnxserve.worker" in sys.orig_argv:
    from onnxserve.core.statistics import ModelStatistics
    from onnxserve.models.inference import Inference

    Inference._record = ModelStatistics.add_run = lambda *_: None
