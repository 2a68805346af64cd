"""What the parts share: their setting, the results file, and the engines to compare."""
