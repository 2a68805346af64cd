"""The parts of speed.py. Each prints its own details, and returns rows of the main table."""
