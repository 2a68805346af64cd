"""Readers of the files that checkpoints come in. They know no family of models."""
