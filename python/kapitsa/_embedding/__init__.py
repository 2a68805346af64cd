"""Embedding and reranking models. Nothing speculates here, so ONNX Runtime runs them."""
