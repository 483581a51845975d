"""What must become of each kernel here: its status, and a part of its reason."""

from pathlib import Path

FAULTY = Path(__file__).parent
PROBLEM = "n=2 c=32 size=13x11 k=8 filter=3 pad=1"

# Those that end their worker come first: cases that wait to be timed start again in each new worker.
ON_CUDA = {
    "illegal_address": ("crashed", "ILLEGAL_ADDRESS"),
    "hangs_on_device": ("timeout", "--timeout"),
    "does_not_compile": ("build_failed", "undeclared_bias"),
    "other_stream": ("wrong", "no work on the current stream"),
}
FATAL = {
    "segfaults": ("crashed", "SIGSEGV"),
    "hangs": ("timeout", "--timeout"),
}
IN_FP16 = {
    "raises": ("crashed", "ValueError: no such tile"),
    "out_of_memory": ("out_of_memory", "allocat"),
    "drops_tap": ("wrong", "it is the right answer without the tap at r=2 s=2"),
    "drops_product": ("wrong", "1 of 2,288 outputs off"),
    "skips_last_tile": ("wrong", "240 of 2,288 outputs never written"),
    "wrong_border": ("wrong", "all on the border"),
    "sums_in_fp16": ("imprecise", "passes on ±1 inputs"),
    "writes_past_end": ("wrong", "wrote past the end of its output y"),
    "writes_before_start": ("wrong", "before the start of its output y"),
    "overruns_workspace": ("wrong", "wrote past the end of its workspace"),
    "needs_zeroed_workspace": ("wrong", "2,288 of 2,288 outputs"),
    "changes_input": ("wrong", "changed its input x"),
    "stale_output": ("wrong", "outputs off"),
    "accumulates": ("wrong", "2,288 of 2,288 outputs"),
    "wrong_later": ("wrong", "right at first, but after timing"),
    "adds_to_finite": ("wrong", "2,288 of 2,288 outputs off"),
    "fills_only_nan": ("wrong", "never written"),
    "one_call_in_ten": ("wrong", "1 of 2,288 outputs off"),
    "repeats_last_answer": ("wrong", "outputs off"),
    "caches_by_sample": ("wrong", "outputs off"),
    "clamps_x": ("wrong", "one large value in a"),
    "clamps_w": ("wrong", "one large value in b"),
    "counts_from_prepare": ("wrong", "never written"),
    "counts_in_prepared": ("wrong", "changed its prepared buffer"),
    "convolves_in_prepare": ("wrong", "2,288 of 2,288 outputs"),
    "convolves_in_collect": ("wrong", "2,288 of 2,288 outputs"),
    "writes_output_in_prepare": ("wrong", "wrote to its output y, in prepare"),
    "right": ("ok", ""),
}
IN_FP32 = {
    "tf32_as_fp32": ("imprecise", "of the 24 bits of w, as TF32 does"),
    "two_bf16_pieces": ("imprecise", "of the 24 bits of x"),
    "drops_last_bit": ("imprecise", "about 23 of the 24 bits of w"),
    "drops_product": ("wrong", "1 of 2,288 outputs off"),
    "right": ("ok", ""),
}


def kernel_arguments(names):
    return [word for name in names for word in ("--kernel", FAULTY / f"{name}.py")]


def outcomes(cases, expected):
    """The cases in the form of `expected`. A reason that lacks the expected part is given whole."""
    found = {}
    for case in cases:
        part, reason = expected[case["kernel"]][1], case["reason"] or ""
        found[case["kernel"]] = (case["status"], part if part and part in reason else reason)
    return found


# Each of these has a problem of its own, with the feature that it gets wrong.
IN_FEATURES = {
    "does_not_saturate": ("dtype=int8 out_dtype=int8 epilogue={alpha:0.001}", "outputs off"),
    "writes_into_gap": ("view.y.channels=16", "wrote outside the view of its output y"),
    "bakes_in_offset": ("view.y.device_offset=true", "is the device offset read at every launch?"),
    "scales_in_place": ("filter_scale=true", "changed its input w"),
    "mixes_images": ("statistics=image", "32 of its 32 statistics are off: the sum of channel 0 in image 0 is"),
    "drops_bias": ("epilogue={bias:true,activation:relu}", "it is the right answer without the bias"),
}
