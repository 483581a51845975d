"""Checking and timing cases in a worker, and the runner that survives it."""
