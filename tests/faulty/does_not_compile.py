"""Names a variable that does not exist."""

from .naive import steps

DEVICE = "cuda"

configs, build, bind = steps("DOES_NOT_COMPILE")
