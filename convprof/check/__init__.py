"""Is the answer right? Inputs, the reference, error bounds and guard bands."""
