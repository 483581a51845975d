"""The padding of one axis, for formats that state the size of the output instead."""

from convprof.problems.importers.findings import Skipped


def span_of(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


def pad_reaching(out: int, size: int, span: int, stride: int, before: int) -> tuple[int, int]:
    """Several trailing pads give the same output. The even one is preferred: it is how frameworks state a layer."""
    least = (out - 1) * stride + span - size - before
    if before < 0 or least <= -stride:
        raise Skipped("it crops its input, and padding cannot be negative")
    return before, before if least <= before < least + stride else max(least, 0)


def transposed_pad_reaching(out: int, size: int, span: int, stride: int, before: int) -> tuple[tuple[int, int], int]:
    """The padding and the output padding of a transposed problem."""
    after = (size - 1) * stride + span - out - before
    if before < 0 or after <= -stride:
        raise Skipped("its output is larger than its filter reaches")
    extra = before - after if 0 <= before - after < stride else max(-after, 0)
    return (before, after + extra), extra
