import json
import shutil

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline import UserError
from pipeline.config import Config
from pipeline.data.spreadsheet import format_csv, format_csv_row, parse_csv
from pipeline.services.inspect import inspect_dataset


def test_inspect_finds_each_problem_and_keeps_duplicates_together(tmp_path):
    data = tiny.write_classes(tmp_path / "data", ["ant", "unknown"], range(30))
    tiny.write_classes(data, ["猫 $^$"], [99])
    (data / "ant/0_0.png").write_bytes((data / "ant/0_0.png").read_bytes()[:200])
    shutil.copy(data / "ant/0_1.png", data / "unknown/both.png")
    shutil.copy(data / "ant/0_2.png", data / "ant/copy.png")
    for index in range(3, 13):
        Image.open(data / f"ant/0_{index}.png").resize((60, 60)).save(data / f"ant/near{index}.jpg", quality=95)
    original_contents = tiny.read_file_contents(data)
    process = tiny.run_stagefit("inspect", data, "--json", cwd=tmp_path)
    report = json.loads(process.stdout)
    assert {entry["path"]: entry["reason"][:9] for entry in report["left_out"]} == {
        "ant/0_0.png": "truncated", "ant/0_1.png": "one pictu", "unknown/both.png": "one pictu",
    }  # fmt: skip
    assert report["exact_duplicates"] == [["ant/0_2.png", "ant/copy.png"]]
    assert sorted(report["near_duplicates"]) == sorted([f"ant/0_{n}.png", f"ant/near{n}.jpg"] for n in range(3, 13))
    assert report["duplicates_across_splits"] == []
    assert report["placeholder_labels"] == ["unknown"]
    assert report["missing_from_split"] == {"val": ["猫 $^$"], "test": ["猫 $^$"]}
    assert {path.stem for path in (tmp_path / "stagefit-inspect").glob("*.png")} == {
        "classes",
        "batch",
        "augmentations",
    }
    assert tiny.read_file_contents(data) == original_contents


def test_duplicates_across_predefined_splits_are_reported(tmp_path):
    tiny.write_classes(tmp_path / "data/train", ["a", "b"], range(5))
    tiny.write_classes(tmp_path / "data/test", ["a"], [4, 5])
    report, _ = inspect_dataset(tmp_path / "data", Config(), tmp_path / "out")
    assert report["duplicates_across_splits"] == [["test/a/0_4.png", "train/a/0_4.png"]]


def test_losing_over_five_percent_stops_training_unless_allowed(tmp_path):
    data = tiny.write_classes(tmp_path / "data", ["photos"], range(21))
    lines = [f"0_{n},{'ab'[n % 2]},p{n // 4}" for n in (*range(20), 50, 51)]
    (data / "labels.csv").write_text("\n".join(["id,label,patient", *lines]))
    overrides = {"data.group_column": "patient"}
    with pytest.raises(UserError, match=r"2 of 22 labelled images(.|\n)*max_lost_fraction"):
        tiny.train_run(data, tmp_path / "run", overrides)
    assert [tuple(row.values()) for row in tiny.read_csv_rows(tmp_path / "run/left_out.csv")] == [
        ("0_50", "a row without a file"), ("0_51", "a row without a file"), ("photos/0_20.png", "a file without a row"),
    ]  # fmt: skip
    tiny.train_run(data, tmp_path / "run", overrides | {"data.max_lost_fraction": 0.1}, stage=1)
    assert (
        len({(int(row["path"][9:-4]) // 4, row["split"]) for row in tiny.read_csv_rows(tmp_path / "run/split.csv")})
        == 5
    )


@given(st.lists(st.text("=+-@'\t\r\n ,\"01e.aé"), min_size=1, max_size=4))
def test_names_read_back_unchanged(names):
    assert [row["name"] for row in parse_csv(format_csv(["name", "x"], [(n, 1) for n in names]))] == names


def test_formulas_and_lookalike_numbers_stay_text():
    assert format_csv_row(["=1+1", "@x", "007", "1e5", "cat", "12", -3]) == "'=1+1,'@x,'007,'1e5,cat,12,-3\n"
