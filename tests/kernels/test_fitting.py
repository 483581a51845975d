from dataclasses import asdict, replace

from benchmarks.fit_cost_models import fit, log_estimates, loss_percent, read_measured, rewritten
from kernels.shared.hardware import MmaCosts
from tests.sample_kernels import ROOT


def test_the_fit_finds_the_constant_that_made_the_times():
    present, measured = asdict(MmaCosts()), read_measured([ROOT / "reports/h100/resnet50-mma.jsonl"])["mma"]
    true = present | {"mma_clocks": 3.0}
    made = [replace(each, log_us=log_estimates("mma", true, each)) for each in measured]
    fitted = fit("mma", present, made, steps=6)
    assert fitted["mma_clocks"] > 1.8
    assert loss_percent("mma", fitted, made) <= loss_percent("mma", present, made)


def test_writing_changes_only_that_kernels_constants():
    source = (ROOT / "kernels/shared/hardware.py").read_text()
    changed = zip(source.splitlines(), rewritten(source, "grouped", {"mma_clocks": 7.5}).splitlines(), strict=True)
    assert [pair for pair in changed if len(set(pair)) > 1] == [
        ("    mma_clocks: float = 0.581", "    mma_clocks: float = 7.5")
    ]
