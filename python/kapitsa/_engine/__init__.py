"""The public classes, and the loop that drives the C++ engine."""
