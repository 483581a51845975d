from pathlib import Path

from tests.sample_kernels import POINTWISE

SWEEP = f"{POINTWISE} n=1,2,3,4,5,6"
OPTIONS = ["--kernel", "numpy", "--check-only"]


def batches(cases):
    return sorted(case["n"] for case in cases)


def test_shards_depend_on_ids_alone_and_merge_into_the_whole(cli, run_cases):
    first = run_cases(SWEEP, *OPTIONS, "--shard", "1/2", output="1.jsonl")
    second = run_cases(f"{POINTWISE} n=6,5,4,3,2,1", *OPTIONS, "--shard", "2/2", output="2.jsonl")
    assert {int(case["id"], 16) % 2 for case in first.cases} == {0}
    assert {int(case["id"], 16) % 2 for case in second.cases} == {1}
    assert "lack shard 2/2" in cli("merge", "1.jsonl", "-o", "all.jsonl").stderr
    assert "--force" in cli("merge", "1.jsonl", "2.jsonl", "-o", "all.jsonl").stderr
    Path("copy.jsonl").write_bytes(Path("1.jsonl").read_bytes())
    assert cli("merge", "1.jsonl", "2.jsonl", "copy.jsonl", "-o", "all.jsonl", "--force").exit_code == 0
    merged = Path("all.jsonl").read_text()
    resumed = run_cases(SWEEP, *OPTIONS, "--resume", output="all.jsonl")
    assert (resumed.exit_code, batches(resumed.cases)) == (0, [1, 2, 3, 4, 5, 6])
    assert (Path("all.jsonl").read_text(), merged.count("\n")) == (merged, 1 + 6)
    assert "--shard was 1/2" in run_cases(SWEEP, *OPTIONS, "--shard", "2/2", "--resume", output="1.jsonl").stderr


def test_an_empty_shard_succeeds_and_merges(cli, run_cases):
    results = [run_cases(POINTWISE, *OPTIONS, "--shard", f"{index}/2", output=f"{index}.jsonl") for index in (1, 2)]
    assert sorted((result.exit_code, len(result.cases)) for result in results) == [(0, 0), (0, 1)]
    assert "warning" not in cli("merge", "1.jsonl", "2.jsonl", "-o", "all.jsonl").stderr
    assert len(cli("show", "all.jsonl", "--format", "json").rows) == 1


def test_unlike_runs_are_refused_and_no_input_is_overwritten(cli, run_cases):
    run_cases(POINTWISE, *OPTIONS, output="a.jsonl")
    Path("b.jsonl").write_text(Path("a.jsonl").read_text().replace('"seed":0', '"seed":1'))
    result = cli("merge", "a.jsonl", "b.jsonl", "-o", "all.jsonl")
    assert (result.exit_code, "seed was 0, and is now 1" in result.stderr, Path("all.jsonl").exists()) == (
        2,
        True,
        False,
    )
    assert "a file of its own" in cli("merge", "a.jsonl", "-o", "a.jsonl", "--force").stderr
