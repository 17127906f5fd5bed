inputs:
  image: bytes[1]
outputs:
  text: string[lines]
  score: float32[lines]
  corners: float32[lines, 4, 2]
