"""A colour and a marker for each kernel, so that colour is never the only cue."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from zlib import crc32


@dataclass(frozen=True, slots=True)
class Look:
    colour: str
    marker: str
    hollow: bool = False


Palette = Mapping[str, Look]  # by kernel

INK = "#222222"
# Okabe and Ito's colours, less yellow and black, then three of Paul Tol's.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#56B4E9", "#E69F00", "#CC79A7", "#332288", "#882255", "#999933")
_MARKERS = "oDs^vP<X>p"  # one more than the colours, so that 90 kernels differ
_SLOTS = {"hopper": 0, "cudnn": 1, "direct": 2, "mma": 3, "cutlass": 4, "torch": 5, "numpy": 6}
# Greys are for what is not a kernel.
NEUTRAL = tuple(
    Look(colour, marker, hollow)
    for markers in ("os^D", "vP<X")
    for (colour, hollow), marker in zip(
        ((INK, False), ("#999999", False), (INK, True), ("#777777", True)), markers, strict=True
    )
)


def palette_of(kernels: Iterable[str]) -> Palette:
    """The commonest built-ins have fixed looks. Any other name picks its own, unless that one is taken."""
    names = sorted(set(kernels))
    slots = {name: _SLOTS[name] for name in names if name in _SLOTS}
    for name in names:
        if name not in slots:
            start = crc32(name.encode(errors="replace"))
            choices = [(start + step) % len(_COLOURS) for step in range(len(_COLOURS))]
            slots[name] = next((slot for slot in choices if slot not in slots.values()), len(slots))
    return {name: Look(_COLOURS[slot % len(_COLOURS)], _MARKERS[slot % len(_MARKERS)]) for name, slot in slots.items()}
