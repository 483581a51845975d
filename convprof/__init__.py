"""A profiler for convolution kernels: is it right, how fast is it, and did it get slower?"""

__version__ = "0.1.0"
