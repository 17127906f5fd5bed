"""Prints the runtime's version and providers, for a process that must not import it."""

import onnxruntime

print(f"onnxruntime {onnxruntime.__version__}: {', '.join(onnxruntime.get_available_providers())}")
