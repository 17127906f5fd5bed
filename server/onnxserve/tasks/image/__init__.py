"""Classification, embeddings and detection, for models that take pictures."""
