import pytest

BASE = "c=8 size=9 k=16 filter=3"
DEFAULTS = "defaults: {c: 8, size: 9, k: 16, filter: 3}\nproblems:\n"


@pytest.mark.parametrize(
    "text",
    [
        "epilogue={bias:true,activation:relu}",
        "epilogue={ activation: ReLU, bias: yes, alpha: 1.0, beta: -0 }",
        'epilogue={"bias": true, "activation": "relu"}',
        "epilogue='{bias=true, activation=relu}' n=1",
        "epilogue.activation=relu epilogue={bias:true}",
        "epilogue.bias=true,epilogue.activation=relu",
    ],
)
def test_an_epilogue_reads_the_same_however_it_is_spelled(rows, text):
    (row,) = rows(yaml=DEFAULTS + "  - epilogue: {bias: true, activation: relu}")
    assert (row["name"], row["epilogue"]) == ("c8-9x9-k16-f3-bias+relu", {"bias": True, "activation": "relu"})
    assert rows(f"{BASE} {text}") == rows(BASE, "--set", text) == [row]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("epilogue=none view=none filter_scale=false statistics=none", ""),
        ("epilogue={} view={x:{},y:none}", ""),
        ("epilogue={alpha:1,beta:0,bias:false,activation:none}", ""),
        ("epilogue.expr=(acc)", ""),
        ("view={x:{channels:8,row_pitch:72},y:{channels:16,channel_offset:0,row_pitch:112}}", ""),
        ("view.y={channels:20,row_pitch:140}", "view.y.channels=20"),
        ("layout=nchw view.x.row_pitch=9", "layout=nchw"),
        ("transposed=true view.y.row_pitch=176", "transposed=true"),
        ("epilogue={expr:min((acc)/64.0,+6)}", "epilogue.expr='min(acc / 64, 6)'"),
    ],
)
def test_equal_meanings_share_an_id(rows, one, other):
    assert rows(f"{BASE} {one}") == rows(f"{BASE} {other}")


def test_ids_of_fused_problems_never_change(rows):
    found = rows(f"{BASE} epilogue={{alpha:2,bias:true}},{{expr:acc/64-1e-3}} filter_scale=true view.y.channels=96")
    assert [row["id"] for row in found] == ["75d9ae313ec386d1", "c71483b9f0ed65ce"]


def test_lists_sweep_at_any_level_and_name_their_problems(rows):
    found = rows(
        yaml=DEFAULTS + "  - {name: a, epilogue: [none, {beta: 0.5, activation: [relu, gelu]}]}\n"
        "  - {name: b, view: {y: {channels: 48}}, sweep: {view.y.channel_offset: {from: 0, to: 32, step: 32}}}\n"
    )
    assert [row["name"] for row in found] == [
        "a/epilogue=none",
        "a/epilogue=beta0.5+relu",
        "a/epilogue=beta0.5+gelu",
        "b/view.y.channel_offset=0",
        "b/view.y.channel_offset=32",
    ]


def test_a_dotted_key_changes_one_part_and_a_mapping_replaces_all(rows):
    file = DEFAULTS + "  - {view.x.row_pitch: 80, view.y.channels: 32, view.y.channel_offset: 8}"

    def view(override):
        return rows("--set", override, yaml=file)[0]["view"]

    assert view("view.y.channels=96") == {"x": {"row_pitch": 80}, "y": {"channels": 96, "channel_offset": 8}}
    assert view("view.y={channels:96}") == {"x": {"row_pitch": 80}, "y": {"channels": 96}}
    assert view("view=none") is None


def test_the_table_has_a_column_for_each_feature_in_use(cli):
    heading, line = cli("problems", f"{BASE} epilogue.expr=acc/2").stdout.splitlines()[:2]
    assert (heading.split()[-2:], line.endswith("{expr:'acc / 2'}")) == (["count", "epilogue"], True)


def test_mistakes_inside_a_mapping_come_at_once_with_their_own_lines(refusal):
    file = DEFAULTS + (
        "  - epilogue:\n      alpha: .inf\n      activation: rleu\n"
        "  - epilogue: {expr: min(acc, 6)}\n"
        "  - epilogue: {bias:true}\n"
        "  - view.y.channels: 8\n"
    )
    expected = [
        "<stdin>:4: epilogue.alpha: expected a finite number",
        "<stdin>:5: epilogue.activation: got 'rleu'; did you mean relu?",
        "<stdin>:6: epilogue: a comma ends a value between braces; put the expression in quotes",
        "<stdin>:7: epilogue.bias:true: put a space after the colon",
        "<stdin>:8: view.y.channels: k=16 channels from offset 0 do not fit in 8",
    ]
    lines = refusal(yaml=file).splitlines()[1:]
    assert [line.strip()[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epilogue.bias=true op=dgrad", "epilogue: is only for fprop, and op is dgrad"),
        ("epilogue={expr:acc,bias:true}", "epilogue.expr: is the whole epilogue and excludes bias"),
        ("epilogue=relu", "write {activation: relu}"),
        ("epilogue=bias:true", "the shell takes the braces away"),
        ("epilogue={bias:true", "{ is not closed"),
        ("epilogue={bias:true,bias:false}", "given twice"),
        (f"epilogue={'[' * 5000}{']' * 5000}", "nested over 32 deep"),
        ("epilogue.alpha=1e39", "beyond fp32"),
        ("activation=relu", "did you mean epilogue.activation?"),
        ("filter_scale=true transposed=true", "only for plain fprop"),
        ("filter_scale=true op=wgrad", "only for plain fprop"),
        ("statistics=true", "expected none, batch, image"),
        ("statistics=batch op=dgrad", "is only for fprop"),
        ("statistics=batch dtype=int8", "needs an out_dtype of fp16, bf16, tf32, fp32, got int32"),
        ("statistics=image dynamic=n", "excludes dynamic"),
        ("statistics=image view.y.channels=96", "excludes a view of y"),
        ("view={channels:96}", "belongs under x or y"),
        ("view.y.pitch=96", "did you mean row_pitch?"),
        ("view.x.channel_offset=1", "set channels, those of the wider tensor, to at least 9"),
        ("view.x={channels:10,row_pitch:89}", "must be at least a row, 90 elements"),
        ("view.y.row_pitch=6 layout=nchw", "must be at least a row, 7 elements"),
        ("view.y.device_offset=16", "expected true or false"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_feature_is_refused_with_its_fix(refusal, text, message):
    assert message in refusal(f"{BASE} {text}")


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        ("acc ** 2", "there are no powers"),
        ("acc ^ 2", "there are no powers"),
        ("acc >> 8", "there are no shifts"),
        ("acc if acc > 0 else 0", "write where(condition, a, b)"),
        ("acc > 0 ? acc : 0", "write where(condition, a, b)"),
        ("0 < acc < 6", "comparisons cannot be chained"),
        ("(acc > 0) & (acc < 6)", "so multiply them"),
        ("acc < 0 or acc > 6", "so take the larger"),
        ("acc => 0", "compare with ==, <= or >="),
        ("where(acc > 0, acc)", "where takes 3 arguments, got 2; write where(acc > 0, acc, 0)"),
        ("acc + bais", "did you mean bias?"),
        ("torch.relu(acc)", "did you mean relu?"),
        ("open(acc)", "the variables are acc, bias, residual"),
        ("min(acc)", "min takes 2 arguments, got 1"),
        ("clamp(acc, min=0, max=6)", "there are no keyword arguments"),
        ("acc * True", "write a number"),
        ("acc * inf", "numbers must be finite"),
        ("acc * 1e999", "beyond fp32"),
        ("acc * 1e-60", "beyond fp32"),
        ("acc * 0.5f", "got '0.5f'"),
        ("2 acc", "expected an operator"),
        ("acc +", "ends early"),
        ("bias + 1", "must use acc"),
        ("(" * 400 + "acc" + ")" * 400, "nested over 32 deep"),
        ("acc" + "+1" * 400, "nested over 32 deep"),
        ("acc" + "+1" * 500, "over 1,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_expression_is_refused_with_its_fix(refusal, expr, message):
    assert message in refusal(yaml=DEFAULTS + f'  - epilogue: {{expr: "{expr}"}}')


@pytest.mark.parametrize("text", ["dynamic=size+n", "dynamic=N,size", "dynamic=[batch, size]", "dynamic=n+size+n"])
def test_dynamic_fields_read_the_same_however_they_are_spelled(rows, text):
    (row,) = rows(yaml=DEFAULTS + "  - dynamic: [n, size]")
    assert (row["name"], row["dynamic"]) == ("c8-9x9-k16-f3-any_n+size", "n+size")
    assert rows(f"{BASE} {text}") == rows(yaml=DEFAULTS + "  - dynamic: size, n") == [row]


def test_dynamic_is_swept_if_a_value_is_more_than_a_name(rows):
    plain, *others = rows(f"{BASE} dynamic=none,n,all")
    assert plain == rows(BASE)[0]
    assert [row["dynamic"] for row in others] == ["n", "n+size+channels+filter+stride+pad"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dynamic=dilation", "all, none, or some of n, size"),
        ("epilogue.expr=acc*scalar", "write scalar.NAME"),
        ("epilogue.expr=acc*scalar.1a", "write scalar.NAME"),
        ("epilogue.expr=acc" + "".join(f"+scalar.s{index}" for index in range(9)), "has 9 scalars, and the limit is 8"),
        ("dtype=uint8", "expected fp64"),
    ],
)
def test_bad_dynamic_fields_and_scalars_are_refused(cli, text, message):
    result = cli("problems", f"{BASE} {text}")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
