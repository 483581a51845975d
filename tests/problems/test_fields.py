import pytest

BASE = "c=8 k=8 size=16 filter=3"


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        (
            "batch=2 in_channels=4 out_channels=8 g=2 size=9 kernel_size=3 padding=1",
            "n=2 c=4 k=8 groups=2 size=9 filter=3 pad=1",
        ),
        ("c=4 k=8 d=7 h=8 w=9 t=1 r=2 s=3", "c=4 k=8 size=7x8x9 filter=1x2x3"),
        ("c=4 k=8 w=9 s=3", "c=4 k=8 size=[9] filter=3"),
        ("N=2, C=4, K=8, size = 9 X 7, filter=(3, 1)", "n=2 c=4 k=8 size=9x7 filter=3x1"),
        (f"{BASE} stride_h=2 dilation_w=3 pad_w=[1,2] padding_h=4", f"{BASE} stride=2x1 dilation=1x3 pad=4x1:2"),
        (f"{BASE} pad=1 pad_h=0", f"{BASE} pad=0x1"),
        (f"{BASE} dtype=half layout=channels_last op=FPROP pad=valid transposed=no", BASE),
        (f"{BASE} dtype=torch.float32 layout=channels_first", f"{BASE} dtype=fp32 layout=nchw"),
        (f"{BASE} epilogue=none filter_scale=false", BASE),
        ("c=8 groups=depthwise size=16 filter=3", f"{BASE} groups=8"),
    ],
)
def test_spellings_of_one_problem(rows, spelled, plain):
    assert rows(spelled) == rows(plain)


@pytest.mark.parametrize(
    ("fields", "size", "layout"),
    [
        ("size=9 filter=3", [9, 9], "nhwc"),
        ("size=9 filter=3 layout=ncw", [9], "ncw"),
        ("size=9 filter=3 layout=ndhwc", [9, 9, 9], "ndhwc"),
        ("size=9 filter=[3] layout=nchw", [9], "ncw"),
        ("size=9 filter=3 stride=1x1x2 layout=nwc", [9, 9, 9], "ndhwc"),
        ("size=9 filter=3 stride_w=2", [9, 9], "nhwc"),
        ("size=9 d=4 filter=3", [4, 9, 9], "ndhwc"),
    ],
)
def test_rank_comes_from_axes_then_layout(rows, fields, size, layout):
    (row,) = rows(f"c=1 k=1 {fields}")
    assert (row["size"], row["layout"]) == (size, layout)


@pytest.mark.parametrize(
    ("fields", "pad", "output_pad", "out_size"),
    [
        ("filter=4 pad=same", [1, 2], 0, 10),
        ("filter=3 stride=2 pad=same", [0, 1], 0, 5),
        ("filter=1 stride=4 pad=same", [0, 0], 0, 3),
        ("filter=3 dilation=2 pad=causal", [4, 0], 0, 10),
        ("filter=3 stride=2 pad=1 output_pad=1 transposed=true", [1, 1], 1, 20),
        ("filter=3 stride=2 pad=same transposed=true", [0, 1], 0, 20),
        ("filter=3 stride=2 pad=same output_pad=1 transposed=true", [1, 1], 1, 20),
        ("filter=1 stride=3 pad=same transposed=true", [0, 0], 2, 30),
        ("filter=4 stride=2 pad=causal transposed=true", [0, 2], 0, 20),
        ("filter=3 dilation=3 output_pad=2 transposed=true", [0, 0], 2, 18),
    ],
)
def test_padding(rows, fields, pad, output_pad, out_size):
    (row,) = rows(f"c=1 k=1 size=[10] {fields}")
    assert (row["pad"], row["output_pad"], row["out_size"]) == ([pad], [output_pad], [out_size])


def test_output_types(rows):
    assert [row["out_dtype"] for row in rows(f"{BASE} dtype=int8,e4m3,bf16")] == ["int32", "fp16", "bf16"]
    assert len(rows(f"{BASE} dtype=int8,fp16 out_dtype=int8,fp32")) == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (f"{BASE} stirde=2", "stirde: did you mean stride?"),
        ("c=8 k=8 size=16 kernel=3", "kernel: did you mean filter?"),
        (f"{BASE} dtype=pf16", "dtype: got 'pf16'; did you mean"),
        (f"{BASE} dtype=int32", "dtype: got 'int32'; expected fp64"),
        (f"{BASE} n=1 batch=2", "batch: given twice, also as n"),
        (f"{BASE} n=0", "n: must be at least 1"),
        (f"{BASE} n=1.5", "n: expected a whole number"),
        (f"{BASE} n=2147483648", "n: must be at most 2,147,483,647"),
        (f"{BASE} n={'9' * 5000}", "n: must be at most"),
        (f"{BASE} pad=-1", "pad: must be at least 0"),
        (f"{BASE} groups=3", "groups: 3 does not divide c=8"),
        (f"{BASE} dilation=8", "filter: spans 17x17, more than the padded input of 16x16"),
        (f"{BASE} out_dtype=int32", "int32 needs int8 inputs"),
        (f"{BASE} out_dtype=fp64", "fp64 needs fp64 inputs"),
        (f"{BASE} dtype=fp64 out_dtype=fp32", "fp64 inputs give only fp64"),
        (f"{BASE} output_pad=1", "is only for transposed problems"),
        (f"{BASE} output_pad=2 stride=2 transposed=true", "must be less than the stride or the dilation"),
        (f"{BASE} pad=9 transposed=true", "crops away the whole output"),
        (f"{BASE} pad=2147483647", "would be over 2,147,483,647"),
        (f"{BASE} count=1,2", "count: cannot be swept"),
        (f"{BASE} stride=[1,2", "a bracket is not closed"),
        (f"{BASE} stride={'[' * 5000}", "nested over 32 deep"),
        (f"{BASE} filter_scale=0.5", "filter_scale: expected true or false"),
        ("c=8 size=16 filter=3", "k: missing"),
        ("c=8 k=8 size=16 filter=65537", "filter: must be at most 65,536"),
        ("c=8 k=8 h=16 filter=3", "w: missing"),
        ("c=8 k=8 size=8x8 h=16 filter=3", "h: given twice, also in size"),
        ("c=8 k=8 size=[16] filter=3 stride_h=2", "stride_h: no such axis"),
        ("c=8 k=8 size=[16] filter=3 pad=[2,0]", "for before and after, write pad: 2:0"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_field_is_named_with_its_fix(refusal, fields, message):
    error = refusal(fields)
    assert message in error
    assert len(error) < 600
