"""Spins on the GPU for ever."""

from .naive import steps

DEVICE = "cuda"

configs, build, bind = steps("HANGS_ON_DEVICE")
