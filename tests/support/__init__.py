"""What the tests share: a server process, clients, models and onnxruntime called directly."""
