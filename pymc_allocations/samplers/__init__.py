"""Samplers that make a whole run, and return what `pm.sample` returns."""
