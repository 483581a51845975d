"""DeepBench's (Baidu) and oneDNN's own files, when CONVPROF_TEST_DATA names a folder that has them."""

import os
from pathlib import Path

import pytest

from tests.resnet import shapes

DATA = Path(os.environ.get("CONVPROF_TEST_DATA", "")).absolute()
SHAPES = {
    "1d_wavenet": 13,
    "3d_unet": 8,
    "basic": 54,
    "dilated": 42,
    "mobilenet": 11,
    "mobilenet_dw": 9,
    "regression_padding": 21,
    "resnet_50_v1_5": 23,
    "resnext_101": 24,
    "stable_diffusion": 45,
    "tails": 70,
}

pytestmark = pytest.mark.skipif(not (DATA / "benchdnn").is_dir(), reason="CONVPROF_TEST_DATA is not set")


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_of_a_benchdnn_file_loads(rows, name):
    assert len(rows(DATA / "benchdnn" / f"shapes_{name}")) == SHAPES[name]


@pytest.mark.parametrize(("name", "count"), [("training", 94), ("inference_server", 107)])
def test_both_forms_of_deepbench_agree(rows, name, count):
    table, descriptors = rows(DATA / f"deepbench_{name}.csv"), rows(DATA / "benchdnn" / f"shapes_deepbench_{name}")
    assert [(row["id"], row["count"]) for row in table] == [(row["id"], row["count"]) for row in descriptors]
    assert (len(table), sum(row["count"] for row in table)) == (count - 4, count)


def test_benchdnns_resnet50_is_the_shipped_set(rows):
    assert shapes(rows(DATA / "benchdnn" / "shapes_resnet_50_v1_5", "--set", "n=128")) == shapes(rows("resnet50"))
