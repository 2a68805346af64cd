"""Finding checkpoints, reading them, and converting them to native files."""
