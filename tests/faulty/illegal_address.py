"""Writes to an address that is not mapped."""

from .naive import steps

DEVICE = "cuda"

configs, build, bind = steps("ILLEGAL_ADDRESS")
