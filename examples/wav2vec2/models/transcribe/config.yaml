inputs:
  wav: bytes[1]
outputs:
  text: string[1]
ensemble:
  - {model: samples, inputs: [wav], outputs: [input_values]}
  - {model: wav2vec2, inputs: [input_values], outputs: [logits]}
  - {model: letters, inputs: [logits], outputs: [text]}
