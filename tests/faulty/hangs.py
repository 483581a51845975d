"""Never returns."""

import os
import time

DEVICE = ("cpu", "cuda")


def run(problem, a, b, out):
    print("hanging in process", os.getpid())
    time.sleep(3600)
