"""One file for each family. A module here is found by its FAMILIES, and is listed nowhere else."""
