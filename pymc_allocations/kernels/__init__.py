"""The numba toolkit that families, targets and moves are written with."""
