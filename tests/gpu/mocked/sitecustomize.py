"""With this folder on their path, model processes have the mock GPU."""

import os
import sys

if "onnxserve.model_process" in sys.orig_argv:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from support import mock_gpu

    mock_gpu.install()
