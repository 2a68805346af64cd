"""A GGUF file's container, weight blocks and vocabulary."""
