"""Bank conflicts in shared memory."""

from collections import Counter
from functools import lru_cache


@lru_cache(maxsize=8192)
def passes(access_bytes: int, digits: tuple[tuple[int, int], ...]) -> float:
    """Through the banks, for a warp's load. Its lanes count in these digits: how many, and bytes apart."""
    together, width = 128 // max(4, access_bytes), max(4, access_bytes)
    places = set()
    for lane in range(together):
        address = 0
        for count, step in digits:
            lane, digit = divmod(lane, count)
            address += digit * (step or 4096)
        places.add(address // width)
    return 32 / together * max(Counter(place % together for place in places).values())
