"""The parts of `onnxserve bench`."""
