"""Benchmarks of pymc_allocations beside other samplers; see README.md."""
