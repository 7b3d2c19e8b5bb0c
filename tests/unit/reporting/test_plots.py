import subprocess
import sys

import numpy as np
import pytest
from PIL import ImageColor

from pipeline.reporting.charts import Axis, Scale
from pipeline.reporting.plots import BLUE, GRAY, plot_class_counts


@pytest.mark.parametrize(
    ("kind", "low", "high", "expected"),
    [
        ("linear", -0.13, 0.35, ["-0.1", "0", "0.1", "0.2", "0.3"]),
        ("linear", 1.7e9, 1.7e9 + 45, [f"1,700,000,0{tens}0" for tens in range(5)]),
        ("count", 0.4, 2.6, ["1", "2"]),
        ("percent", 0.38, 0.47, ["38%", "40%", "42%", "44%", "46%"]),
        ("log", -3.2, 0.1, ["0.001", "0.01", "0.1", "1"]),
    ],
)
def test_ticks_are_round_values(kind, low, high, expected):
    assert [text for _, text in Scale(Axis("", kind), low, high, inverted=False).compute_ticks()] == expected


def test_bar_areas_follow_the_counts_whatever_the_names():
    counts = {"=$\\frac{$ 猫\n": {"train": 300, "val": 0, "test": 100}, "": {"train": 150, "val": 0, "test": 50}}
    pixels = np.asarray(plot_class_counts(counts))
    train_area, test_area = ((pixels == ImageColor.getrgb(color)).all(2).sum() for color in (BLUE, GRAY))
    assert train_area / test_area == pytest.approx(3, rel=0.05)


def test_report_does_not_import_matplotlib():
    code = "import sys, pipeline.services.report; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
