from pathlib import Path

import pytest

INLINE = "n=1,8 c=64 size=56x56 k=64 filter=3 pad=1"


def test_the_table_of_resnet50_fits_100_columns(cli):
    lines = cli("problems", "resnet50").stdout.splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[1].split()[:9] == ["conv1", "fprop", "fp16", "nhwc", "128", "3", "224x224", "64", "7"]
    assert lines[-1] == "23 problems, 53 uses, 1,046 GFLOP in all"


def test_json_rows_hold_what_follows_from_the_fields(cli):
    first, second = cli("problems", INLINE, "--format", "json").rows
    assert (first["name"], second["name"]) == ("c64-56x56-k64-f3-p1", "n8-c64-56x56-k64-f3-p1")
    assert (first["pad"], first["out_size"], first["epilogue"]) == ([[1, 1], [1, 1]], [56, 56], None)
    assert (first["flops"], first["bytes"]) == (2 * 64 * 64 * 9 * 56 * 56, 2 * (2 * 64 * 56 * 56 + 64 * 64 * 9))


@pytest.mark.parametrize("source", ["smoke", "edge", "resnet50", INLINE])
def test_yaml_reads_back_to_the_same_rows(cli, source):
    written = cli("problems", source, "--format", "yaml").stdout
    again = cli("problems", "-", "--format", "json", stdin=written.encode())
    assert again.rows == cli("problems", source, "--format", "json").rows


@pytest.mark.parametrize("output_format", ["table", "json", "yaml"])
def test_names_cannot_act_on_a_terminal(cli, output_format):
    result = cli("problems", "name=[bold]\x1b[2J\x9b\udcff c=1 k=1 size=1 filter=1", "--format", output_format)
    assert "[bold]" in result.stdout
    assert result.stdout.replace("\n", "").isprintable()


def test_a_file_hides_a_set_of_its_name_but_a_folder_does_not(cli):
    Path("resnet50").mkdir()
    Path("smoke").write_text("problems: [{c: 1, k: 1, size: 1, filter: 1}]")
    assert len(cli("problems", "resnet50", "smoke", "--format", "json").rows) == 24


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "is a folder"),
        (["runs/n=1.yaml"], "no such file or set; expected a file, a set (conv1d, "),
        (["x" * 5000], "no such file or set"),
        (["\x1b[2J\n"], "\\x1b[2J\\n: no such file"),
        (["-"], "<stdin>: is empty"),
        (["-", "-"], "only once"),
        (["c=8", "k=8", "size=9", "filter=3"], 'put it in quotes: "c=8 k=8 size=9 filter=3"'),
        (["smoke", "--set", "n"], "--set n: expected KEY=VALUE"),
        (["smoke", "--set", "n=1", "--set", "batch=2"], "given twice"),
    ],
)
def test_a_bad_source_is_exit_2(cli, arguments, message):
    result = cli("problems", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
