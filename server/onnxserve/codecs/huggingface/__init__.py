"""The forms of Hugging Face's inference API, and those of its Text Embeddings Inference."""
