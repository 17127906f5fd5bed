"""Embeddings in OpenAI's format, and reranking, for models with a tokenizer beside them."""
