import json

import pytest

CLEAN = "name,n,c,size,k,filter,pad_h,count\ncafé,8,64,56,32,3x3,1,2\nb,,3,9,8,1,0,1\n"
MESSY = {
    "marked": CLEAN.encode("utf-8-sig"),
    "utf-16 tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "marked, then edited in windows": b"\xef\xbb\xbf" + CLEAN.replace("3x3", "3×3").encode("cp1252"),
    "windows": CLEAN.replace("3x3", "3×3").encode("cp1252"),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";").replace("64", "64,0")).encode(),
    "titles": ("My layers,,,\n\n" + CLEAN.replace("\nb", "\n,,,\nStage 2,,\nb") + "Total,8,67,65,40,4,1,3\n").encode(),
    "spelling": CLEAN.replace(",n,", ", Batch ,").replace("pad_h", "Pad H").replace("3x3", " 3 X 3 ").encode(),
    "floats": CLEAN.replace("64", "64.0").replace("32", "3.2E+01").replace("3x3", '"(3, 3)"').encode(),
    "extras": CLEAN.replace("count\n", "count,comment\n").replace("2\n", '2,"slow,\nsee log"\n').encode(),
    "pasted twice": CLEAN.replace("\nb", "\n" + CLEAN.splitlines()[0] + "\nb").encode(),
    "markdown": "".join(
        f"| {line.replace(',', ' | ')} |\n" for line in CLEAN.replace("\nc", "\n--,--\nc").split()
    ).encode(),
}


def test_a_table_gives_its_rows(imports):
    assert imports(CLEAN) == (["n=8 c=64 size=56x56 k=32 filter=3 pad=1x0 *2", "n=1 c=3 size=9x9 k=8 filter=1"], "")


@pytest.mark.parametrize("mess", MESSY)
def test_ordinary_mess_changes_nothing(cli, rows, mess):
    assert cli("problems", "-", "--format", "json", stdin=MESSY[mess]).rows == rows(yaml=CLEAN)


def test_what_is_passed_over_is_said(imports):
    assert imports(MESSY["titles"])[1].splitlines() == [
        "note: <stdin>:1: passed over all above the header, on line 3",
        "note: <stdin>:6: skipped: 'Stage 2' is no row of data",
        "note: <stdin>:8: skipped: 'Total' is no row of data",
    ]
    assert imports(MESSY["extras"])[1] == "note: <stdin>:1: ignored the columns that are no fields: comment\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pad_h", "stirde", ":1: column stirde: did you mean stride?"),
        ("pad_h", "batch", ":1: the columns n and batch give the same field"),
        ("64", '"1,024"', ":2: c: 1,024 can be read in more than one way"),
        ("64", "1.000", ":2: c: 1.000 can be read in more than one way"),
        ("64", "64.5", ":2: c: expected a whole number"),
        ("3x3", "3,3", ":2: has 9 cells, and the header has 8"),
        ("b,,3", ",,#REF!", ":3: c: expected a whole number"),
        ("b,,", "b,", ":3: has 7 cells"),
        ("b,,3", "b,,", ":3: c: missing"),
        ("café", '"café', "a quote on line 2 is not closed"),
    ],
)
def test_ambiguity_names_the_line_and_the_cause(refusal, old, new, message):
    assert message in refusal(yaml=CLEAN.replace(old, new))


LAYER = "n=2 c=4 size=14x10 k=6 filter=3x5 stride=2x1 pad=1x2"


def table(header, *rows):
    return "\n".join([header, *(rows or ["2,4,14,10,6,3,5,2,1,1,2"])]) + "\n"


@pytest.mark.parametrize(
    "header",
    [
        "mb,ic,ih,iw,oc,kh,kw,sh,sw,ph,pw",
        "N,C_in,H_in,W_in,C_out,kernel_h,kernel_w,h_stride,w_stride,hpad,wpad",
        "batchSize,inChannels,inputHeight,inputWidth,outChannels,filterHeight,filterWidth,strideY,strideX,padY,padX",
        "Batch size,Channels,IFMAP Height,IFMAP Width,Num Filter,Filter Height,Filter Width,U,V,Padding H,Padding W",
        "N,C,Hi,Wi,K,Y,X,Vertical Stride,Horizontal Stride,pad_rows,pad_cols",
        "N (batch),C (channels),H (px),W (px),K (number of filters),R (filter height),S (filter width),u,v,P,Q",
        "B,Cin,height,width,M,fh,fw,str_h,str_w,paddings.h,paddings.w",
    ],
)
def test_the_usual_names_are_known(imports, header):
    assert imports(table(header))[0] == [LAYER]


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("Cin,Cout,H,W,K,S,P", "4,6,14,10,3,2,1", "n=1 c=4 size=14x10 k=6 filter=3 stride=2 pad=1"),
        ("c,k,h,w,kh,kw,s", "4,6,14,10,3,3,2", "n=1 c=4 size=14x10 k=6 filter=3 stride=2"),
        ("c,k,h,w,r,s,u", "4,6,14,10,3,3,2", "n=1 c=4 size=14x10 k=6 filter=3 stride=2"),
        ("c,k,length,kernel,dil,group", "4,6,50,3,2,2", "n=1 c=4 size=[50] k=6 filter=3 dilation=2 groups=2"),
        (
            "C,K,D,H,W,kT,kH,kW,dT,dH,dW,Strides",
            "4,6,7,8,9,2,3,3,2,1,1,1",
            "n=1 c=4 size=7x8x9 k=6 filter=2x3x3 dilation=2x1x1",
        ),
        ("id,c,k,size,filter,kernel,bias", "7,4,6,9,3,mine,True", "n=1 c=4 size=9x9 k=6 filter=3 epilogue={bias:true}"),
        ("c,k,size,filter,bias,direction", "4,6,9,3,1,bwd_data", "n=1 c=4 size=9x9 k=6 filter=3 op=dgrad"),
        ("c,k,size,filter,type,format", "4,6,9,3,bf16,NCHW", "n=1 c=4 size=9x9 k=6 filter=3 dtype=bf16 layout=nchw"),
        ("c,k,size,filter,op", "4,6,9,3,ConvTranspose2d", "n=1 c=4 size=9x9 k=6 filter=3 transposed=true"),
        ("c,k,size,filter,Type", "4,4,9,3,DepthwiseConv2D\n4,4,9,2,MaxPool", "n=1 c=4 size=9x9 k=4 filter=3 groups=4"),
        ("c,k,size,filter,pad_top,pad_bottom,left pad", "4,6,9,3,0,1,2", "n=1 c=4 size=9x9 k=6 filter=3 pad=0:1x2:0"),
        ("c,k,h,w,r,s,stride,P,Q", "4,6,14,10,3,3,2,7,5", "n=1 c=4 size=14x10 k=6 filter=3 stride=2 pad=1"),
        ("c,k,h,w,r,s,pad,P,Q", "4,6,14,10,3,3,1,14,10", "n=1 c=4 size=14x10 k=6 filter=3 pad=1"),
        ("c,k,size,filter,output size", "4,6,1,4,1", "n=1 c=4 size=1x1 k=6 filter=4 pad=1:2"),
        ("c,k,size,filter,run,Time (s),kernel_ms,tile size", "4,6,9,3,1,2,3,8", "n=1 c=4 size=9x9 k=6 filter=3"),
        ("c,k,input_size,kernel,padding_mode", "3,6,3x9x9,1x3x3,zeros", "n=1 c=3 size=3x9x9 k=6 filter=1x3x3"),
        ("c,k,size,filter,comment,cost,file", "4,6,9,3,slow,2,a.py", "n=1 c=4 size=9x9 k=6 filter=3"),
    ],
)
def test_cells_and_neighbours_decide_what_a_column_holds(imports, header, row, expected):
    assert imports(table(header, row))[0] == [expected]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("c,k,size,filter,Schritt", "4,6,9,3,2", "column Schritt may be geometry; name its field with --column"),
        ("c,k,size,filter,stride,pad,pad_b", "4,6,9,3,1,1,2", "column pad_b may be geometry"),
        ("c,k,size,filter,stride,pad,L", "4,6,9,3,1,1,2", "column L may be geometry"),
        ("c,k,size,filter,stride,pad,dw", "4,4,9,3,1,1,1", "column dw may be geometry"),
        ("c,k,size,filter,stride,pad,is depthwise", "4,4,9,3,1,1,yes", "--column 'is depthwise=ignore'"),
        ("c,size,filter,stride,pad,Ausgaben", "4,9,3,1,1,512", "column Ausgaben may be geometry"),
        ("c,k,size,filter,stride_0", "4,6,9,3,2", "column stride_0 may be geometry"),
        ("c,k,size,filter,auto_pad", "4,6,9,3,SAME_LOWER", "column auto_pad may be geometry"),
        ("c,k,input_size,kernel", "3,6,3x9x9,3", "column input_size seems to hold the channels"),
        ("c,k,size,kernel_size,s", "4,6,9,3,2", "column s may be geometry"),
        ("Cin,Cout,H,W,K,S,D", "4,6,9,9,3,1,2", "column D may be geometry"),
        ("c,k,h,w,r,s,P,Q", "4,6,3,3,3,3,1,1", "add --column P=pad_h --column Q=pad_w, or --column P=out_h"),
        (
            "c,k,h,w,r,s,oh,ow",
            "4,6,14,10,3,3,7,5",
            ":2: oh, ow: the output's size is 7x5, but the other columns give 12x8",
        ),
        ("c,k,h,w,r,s,height", "4,6,14,10,3,3,7", "the columns h and height give the same field"),
    ],
)
def test_a_column_that_may_be_geometry_is_asked_about(refusal, header, row, message):
    assert message in refusal(yaml=table(header, row))


def test_the_user_can_name_any_column(imports):
    text = table("a,b,Höhe (px),e,K,k,f,g,q,i,j,l", "2,4,14,10,6,3,5,2,1,1,2,9")
    pairs = "a=n,B=c,höhe px=h,e=w,k=kh,f=s,g=stride_h,q=stride_w,i=pad_h,j=pad_w,l=ignore"
    assert imports(text, *(f"--column={pair}" for pair in pairs.split(","))) == ([LAYER], "")


@pytest.mark.parametrize(
    ("source", "option", "message"),
    [
        ("-", "cuont=n", "--column cuont: no source has that table column; did you mean count?"),
        ("-", "pad_h=stirde", "--column pad_h=stirde: that is no field; did you mean stride?"),
        ("-", "pad_h=c", "the columns pad_h and c give the same field"),
        ("-", "pad_h", "expected a name and a value"),
        ("smoke", "a=k", "no source has table columns"),
    ],
)
def test_a_column_option_that_fits_nothing_is_refused(cli, source, option, message):
    result = cli("problems", source, "--column", option, stdin=CLEAN.encode())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("field", "advice"),
    [
        ("c_out", "did you mean k?"),
        ("kW", "did you mean s?"),
        ("filter_scal", "did you mean filter_scale?"),
        ("comment", "not a field"),
    ],
)
def test_a_name_is_suggested_only_if_it_is_plausible(refusal, field, advice):
    assert f"{field}: {advice}" in refusal(f"c=4 k=4 size=8 filter=3 {field}=4")


FLAT = {"N": 2, "C_in": 4, "H": 14, "W": 10, "C_out": 6, "kernel": [3, 5], "strides": [2, 1], "padding": [1, 2]}
NESTED = {"input": {"n": 2, "c": 4, "h": 14, "w": 10}, "params": {"k": 6, "kernel": "3x5", "stride": {"h": 2, "w": 1}}}
UNBATCHED = {key: value for key, value in FLAT.items() if key != "N"}


@pytest.mark.parametrize("indent", [None, "\t"])
@pytest.mark.parametrize(
    "document",
    [
        [FLAT],
        FLAT,
        {"net": {"conv2d": [FLAT], "linear": [{"in_features": 8}]}, "version": 3},
        {"config": {"batch_size": 2}, "layers": [UNBATCHED | {"bias": None}, {"type": "relu"}]},
        [{"model": "a", "batch": 8, "layers": [FLAT]}],
        {"layers": [NESTED | {"pad": [[1, 1], [2, 2]]}]},
    ],
)
def test_layers_are_found_anywhere_in_json(imports, document, indent):
    assert imports(json.dumps(document, indent=indent))[0] == [LAYER]


def test_json_may_hold_layers_by_name_or_one_on_each_line(cli, imports):
    assert imports(f"{json.dumps(FLAT)}\n\n" * 2) == ([f"{LAYER} *2"], "")
    assert imports(f"```json\n// the stem\n{json.dumps(FLAT)}\n```") == ([LAYER], "")
    text = json.dumps({"net": {"stem": FLAT, "body": FLAT | {"N": 3}}})
    assert [row["name"] for row in cli("problems", "-", "--format=json", stdin=text.encode()).rows] == ["stem", "body"]


def test_a_tables_own_column_is_not_the_problems_field_of_that_name(cli):
    table = b"c,k,size,filter,dynamic,statistics\n8,8,9,3,True,median\n"
    (row,) = cli("problems", "-", "--format", "json", stdin=table).rows
    assert (row["c"], row["dynamic"], row["statistics"]) == (8, None, None)


def test_problems_listed_as_json_read_back(cli, rows):
    others = (f"c=8 k=8 size=9 filter=3 {field}" for field in ("dynamic=n+size", "statistics=image"))
    listed = cli("problems", "smoke", "fused", *others, "--format", "json")
    assert cli("problems", "-", "--format", "json", stdin=listed.stdout.encode()).rows == listed.rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"layers": [FLAT, FLAT | {"H": 0}]}, indent=0), ":22: h: must be at least 1"),
        (json.dumps({"layers": [FLAT]})[:-2], ":1: not valid JSON"),
        (json.dumps({"layers": [FLAT | {"grouping": 2}]}), "column grouping"),
        ('{"C": [4, 8], "K": [8, 16], "size": [9, 5], "filter": [3, 1]}', "C is a list; write an object for each"),
    ],
)
def test_bad_json_is_refused_with_its_line(refusal, text, message):
    assert message in refusal(yaml=text)


def test_too_many_rows_are_refused(refusal, monkeypatch):
    monkeypatch.setattr("convprof.problems.importers.findings.MAX_PROBLEMS", 1)
    assert "has 2 problems or more, and the limit is 1" in refusal(yaml=CLEAN)


def test_utf8_that_comes_after_megabytes_of_ascii_is_read_as_utf8(cli):
    table = "name,c,k,size,filter\n" + (" " * 100_000 + "\n") * 45 + "3×3,8,8,16,3\n"
    assert [row["name"] for row in cli("problems", "-", "--format", "json", stdin=table.encode()).rows] == ["3×3"]


def test_a_cell_of_an_activation_column_is_blamed_and_not_its_header(cli, imports):
    table = "c,size,k,filter,activation\n8,16,4,3,{}\n8,16,2,3,{}\n".format
    layers = ["n=1 c=8 size=16x16 k=4 filter=3 epilogue={activation:relu}", "n=1 c=8 size=16x16 k=2 filter=3"]
    assert imports(table("ReLU", "linear")) == (layers, "")
    assert "LeakyReLU is no activation that convprof has" in imports(table("LeakyReLU", "Mish"))[1]
    mistyped = cli("problems", "-", stdin=table("relu", "rleu").encode())
    assert mistyped.exit_code == 2 and "<stdin>:3:" in mistyped.stderr
    renamed = cli("problems", "-", "--column", "f=activation", stdin=b"c,size,k,filter,f\n8,16,4,3,relu\n")
    assert "activation:relu" in renamed.stdout


def test_a_size_that_may_hold_the_channels_is_pointed_out(cli, imports):
    asked = cli("problems", "-", stdin=b'cin,cout,kernel_size,input_size\n3,8,3,"(3, 24, 24)"\n')
    assert asked.exit_code == 2 and "input_size seems to hold the channels too" in asked.stderr
    assert "if its first number is the channels" in imports("c,k,filter,size\n3,8,3,3x24x24\n")[1]
    assert imports("c,k,filter,size\n3,8,3,4x24x24\n")[1] == ""
