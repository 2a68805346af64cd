"""The parts of the benchmark. Each module has `measure(setting)`, which yields tables."""
