"""The host's side of kernels/include/claims.cuh."""

_COUNT_BITS = 20
_FEWEST_ROUNDS = 8
COUNTER_BYTES = 8


def can_claim(tiles: int, blocks: int) -> bool:
    """With fewer tiles, a block that claims one too many costs more than the balance gains."""
    return _FEWEST_ROUNDS * blocks <= tiles and tiles + blocks < 2**_COUNT_BITS
