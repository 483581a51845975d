import struct

import pytest

from convprof.devices.launcher import KernelLaunch, in_order
from convprof.devices.patching import patched

pytest.importorskip("cuda.bindings")

ADDRESSES, SHIFTS = (2**40, 2**41), (768, 1280)
MOVED = tuple(address + shift for address, shift in zip(ADDRESSES, SHIFTS, strict=True))


class Noted(KernelLaunch):
    def __init__(self, *words):
        super().__init__(1, (1,) * 7, [struct.pack("Q", word) for word in words], early=False)

    def __call__(self, stream):
        self.seen = (*self.words, stream)


def test_every_word_that_follows_an_address_is_rewritten():
    def bind(a, b):
        return in_order([Noted(7, a + 64), in_order([Noted(b), Noted(a, b + 8)])])

    call = patched(bind(*ADDRESSES), ADDRESSES, bind(*MOVED), SHIFTS)
    call((4096, 16), 5)
    assert [launch.seen for launch in call.launches] == [(7, 4160, 5), (16, 5), (4096, 24, 5)]


@pytest.mark.parametrize(
    "bind", [lambda a, b: Noted(a >> 4), lambda a, b: Noted(b - a), lambda a, b: lambda stream: None]
)
def test_a_binding_that_uses_an_address_in_another_way_is_not_patched(bind):
    assert patched(bind(*ADDRESSES), ADDRESSES, bind(*MOVED), SHIFTS) is None
