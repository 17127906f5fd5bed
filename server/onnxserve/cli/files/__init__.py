"""The files that `onnxserve predict` reads and writes."""
