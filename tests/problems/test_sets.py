from convprof.problems.elements import INPUT_DTYPES
from convprof.problems.epilogue import ACTIVATIONS
from convprof.problems.expression import FUNCTIONS, OPERATORS, VARIABLES
from convprof.problems.sources import load_problems, shipped_sets


def test_no_shipped_set_repeats_a_name(rows):
    assert {"edge", "resnet50", "smoke"} <= set(shipped_sets())
    for name in shipped_sets():
        names = [row["name"] for row in rows(name)]
        assert len(set(names)) == len(names)


def test_resnet50_is_version_1_5(rows):
    found = rows("resnet50", "--set", "n=1")
    assert (len(found), sum(row["count"] for row in found)) == (23, 53)
    # The model's well-known 4.09 billion multiply-adds, less its last, fully connected layer.
    assert sum(row["flops"] * row["count"] for row in found) == 2 * (4_089_184_256 - 2048 * 1000)


def test_fused_covers_every_function_and_views_of_every_op():
    found = load_problems(["fused"])
    epilogues = [problem.epilogue for problem in found if problem.epilogue]
    assert {each.activation for each in epilogues} == {None, *ACTIVATIONS}
    used = {node.op for each in epilogues if each.expr for node in each.tree.walk()}
    assert used == {"number", "neg", *VARIABLES, *OPERATORS, *FUNCTIONS}
    assert {problem.op for problem in found if problem.view} == {"fprop", "dgrad", "wgrad"}
    assert all(problem.features for problem in found)


def test_edge_covers_every_op_type_and_layout_and_stays_small(rows):
    found = rows("edge")
    assert {row["op"] for row in found} == {"fprop", "dgrad", "wgrad"}
    assert {row["dtype"] for row in found} == set(INPUT_DTYPES)
    assert len({row["layout"] for row in found}) == 6
    assert sum(row["flops"] for row in found) < 1e9
