inputs:
  logits: float32[1, frames, 32]
outputs:
  text: string[1]
