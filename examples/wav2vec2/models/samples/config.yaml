inputs:
  wav: bytes[1]
outputs:
  input_values: float32[1, samples]
