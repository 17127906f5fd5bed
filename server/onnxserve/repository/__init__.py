"""What is on disk. Runs in the supervisor, so it never imports onnxruntime."""
