"""Embeddings in OpenAI's format, and reranking in Cohere's and those that follow it."""
