"""Dataset loading: duplicates, the 16-bit scale, corrections, and data held in memory."""

import shutil
from contextlib import closing

import cv2
import numpy as np
import pytest
import tiny
from PIL import Image

from pipeline import UserError
from pipeline.common.cache import Cache
from pipeline.config import DataConfig
from pipeline.config.loading import build_config
from pipeline.data.audit import audit_dataset, format_audit_summary
from pipeline.data.dataset import load_dataset
from pipeline.data.decode import load_pixels
from pipeline.data.readers.dataframe import convert_rows_to_csv
from pipeline.data.splits import split_dataset
from pipeline.data.spreadsheet import format_csv
from pipeline.reporting import figures
from pipeline.services.inspect import inspect_dataset


def load_source(source, **overrides):
    config = build_config({key if key == "task" else f"data.{key}": value for key, value in overrides.items()})
    with closing(Cache(1)) as cache:
        return load_dataset(source, config, cache)


def get_labels(dataset):
    return {sample.path: sample.label for sample in dataset.samples}


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_training_copies_of_held_out_images_are_excluded(orientation, suffix, tmp_path):
    tiny.write_classes(tmp_path / "train", ["a", "b"], range(5))
    tiny.write_classes(tmp_path / "test", ["a"], [4, 5])
    blocks = np.random.default_rng(0).integers(0, 256, (14, 14, 3), np.uint8)
    image = Image.fromarray(blocks).resize((276, 300), Image.Resampling.BILINEAR)
    image.save(tmp_path / "test/a/image.png")
    image.resize((138, 150)).save(tmp_path / f"train/a/small.{suffix}")
    exif = Image.Exif()
    exif[274] = orientation
    image.rotate(180 if orientation == 3 else 90, expand=True).save(tmp_path / f"train/a/turned.{suffix}", exif=exif)

    def load_and_split(**overrides):
        config = build_config({f"data.{key}": value for key, value in overrides.items()})
        return split_dataset(load_source(tmp_path), config).dataset

    dataset = load_and_split()
    assert [entry.path for entry in dataset.excluded] == [
        f"train/a/{n}" for n in ("0_4.png", f"small.{suffix}", f"turned.{suffix}")
    ]
    assert audit_dataset(dataset)["duplicates_across_splits"] == []
    assert len(load_and_split(near_duplicates="ignore").excluded) == 1
    dataset_with_copies = load_and_split(training_copies="keep")
    assert (dataset_with_copies.excluded, set(dataset.samples) < set(dataset_with_copies.samples)) == ([], True)


@pytest.mark.parametrize(("val", "copy_count", "is_val_redrawn"), [([10, 11, 12], 2, False), ([12, 13], 4, True)])
def test_validation_copies_of_test_images_are_excluded(val, copy_count, is_val_redrawn, tmp_path):
    for split, numbers in (("train", range(10)), ("val", val), ("test", [12, 13])):
        tiny.write_classes(tmp_path / split, ["a", "b"], numbers)
    dataset = split_dataset(load_source(tmp_path), build_config()).dataset
    assert [entry.path.split("/")[0] for entry in dataset.excluded] == ["val"] * copy_count
    assert audit_dataset(dataset)["duplicates_across_splits"] == []
    assert {s.path.split("/")[0] for s in dataset.samples if s.split == "val"} == {"train" if is_val_redrawn else "val"}
    assert sum(sample.split == "test" for sample in dataset.samples) == 4


@pytest.mark.parametrize(("suffix", "channels"), [("tif", 1), ("png", 1), ("png", 3), ("tif", 3)])
def test_twelve_bit_files_get_one_scale(suffix, channels, tmp_path):
    for name, max_value in (("bright", 4095), ("dim", 1023)):
        (tmp_path / name).mkdir()
        cv2.imwrite(
            tmp_path / name / f"1.{suffix}", np.full((9, 9, channels), [0, 0, max_value][-channels:], np.uint16)
        )
    dataset = load_source(tmp_path)
    assert dataset.choices == {"task": "single", "data.bit_depth": 12}
    data = build_config(dataset.choices).data
    assert [load_pixels(tmp_path / s.path, data)[4, 4, 0] for s in dataset.samples] == [255, 63]
    assert "too dark" in load_source(tmp_path, bit_depth=16).notes[-1]


def test_a_class_whose_every_file_is_damaged_is_named(tmp_path):
    tiny.write_classes(tmp_path, ["a", "b", "c"], [0])
    (tmp_path / "c/2_0.png").write_bytes(b"<html>")
    assert "Every image of 'c' is left out" in load_source(tmp_path).notes[-1]


@pytest.fixture
def write_corrections(tmp_path):
    def write_corrections(*rows):
        file = tmp_path / f"round{len(list(tmp_path.glob('round*')))}.csv"
        file.write_text(format_csv(("path", "label"), rows), "utf-8")
        return str(file)

    return write_corrections


def test_corrections_relabel_add_and_exclude_and_accumulate(write_corrections, tmp_path):
    data = tiny.write_classes(tmp_path / "data", ["a", "007"], range(3))
    shutil.copy(data / "a/0_0.png", data / "a/twin.png")
    for index, path in enumerate((data / "loose.png", tmp_path / "=new.png", tmp_path / "bad.png")):
        tiny.generate_image(3, index).save(path)
    first = write_corrections(("a/0_0.png", "007"), ("a/0_1.png", "007"), ("a/0_2.png", "(exclude)"), ("gone.png", "a"))
    second = write_corrections(
        (str(data / "a/0_1.png"), "a"),
        ("007/1_0.png", "=new, é"),
        (str(data / "loose.png"), "a"),
        (str(tmp_path / "=new.png"), "a"),
        (str(tmp_path / "bad.png"), "(exclude)"),
    )
    original_contents = tiny.read_file_contents(data)
    dataset = load_source(data, corrections=[first, second])
    assert get_labels(dataset) == {
        "a/0_0.png": "007", "a/twin.png": "007", "a/0_1.png": "a", "loose.png": "a", str(tmp_path / "=new.png"): "a",
        "007/1_0.png": "=new, é", "007/1_1.png": "007", "007/1_2.png": "007",
    }  # fmt: skip
    assert {change[:3] for change in dataset.label_changes} == {
        ("a/0_0.png", "a", "007"), ("a/twin.png", "a", "007"), ("a/0_2.png", "a", None),
        ("007/1_0.png", "007", "=new, é"), ("loose.png", None, "a"), (str(tmp_path / "=new.png"), None, "a"),
    }  # fmt: skip
    assert {entry.path: entry.reason for entry in dataset.excluded} == {
        "gone.png": "a correction that matches no image",
        "a/0_2.png": "excluded by a correction",
        str(tmp_path / "bad.png"): "excluded by a correction",
    }
    assert tiny.read_file_contents(data) == original_contents


def test_a_corrected_row_keeps_its_split_and_group(write_corrections, tmp_path):
    data = tiny.write_classes(tmp_path / "data", ["x"], range(3))
    (data / "t.csv").write_text("id,mass,split,leaf\n0_0,1.5,train,p\n0_1,2,test,q\n0_2,,test,q\n")
    dataset = load_source(
        data, label_column="mass", group_column="leaf", corrections=write_corrections(("x/0_2.png", "3"))
    )
    assert dataset.samples[2][1:4] == ("3.0", "test", "q")
    assert dataset.excluded == []
    with pytest.raises(UserError, match="line 2: 'heavy' is not a number"):
        load_source(data, label_column="mass", corrections=write_corrections(("x/0_2.png", "heavy")))


def test_corrections_of_several_labels_and_bad_corrections(write_corrections, tmp_path):
    data = tiny.write_classes(tmp_path / "data", ["a", "b"], range(2))
    shutil.copy(data / "a/0_0.png", data / "b/both.png")
    file = write_corrections(("a/0_1.png", "c|a"), ("b/1_0.png", ""))
    assert list(get_labels(load_source(data, task="multi", corrections=file)).values()) == [
        "a|b",
        "a|c",
        "",
        "b",
        "a|b",
    ]
    (tmp_path / "bare.csv").write_text("a/0_1.png,b\n")
    for bad, message in (
        (file, "line 3 has no label"),
        (tmp_path / "bare.csv", "path,label"),
        ("no.csv", "not a file"),
    ):
        with pytest.raises(UserError, match=message):
            load_source(data, corrections=bad)


@pytest.mark.parametrize(
    ("raw_labels", "task", "expected"),
    [
        (["007", "=x"], "single", ["007", "=x"]),
        ([np.int64(-1), 2], "single", ["-1", "2"]),
        ([np.float32(0.5), -2], "number", ["0.5", "-2.0"]),
        ([["b", "a"], []], "multi", ["a|b", ""]),
    ],
)
def test_rows_in_memory_become_a_table(raw_labels, task, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.write_classes(tmp_path / "data", ["x"], range(3)))
    rows = [("0_0.png", raw_labels[0]), (tmp_path / "data/x/0_1.png", raw_labels[1])]
    (tmp_path / "run").mkdir()
    (tmp_path / "run/data.csv").write_text(convert_rows_to_csv(rows, DataConfig(image_folder="x")), "utf-8")
    dataset = load_source(tmp_path / "run/data.csv", image_folder="x")
    assert (dataset.choices["task"], [sample.label for sample in dataset.samples]) == (task, expected)
    with pytest.raises(UserError, match="Item 1 of the data"):
        convert_rows_to_csv([rows[0], "x/0_1.png"], build_config().data)


@pytest.mark.parametrize(
    ("header", "cell", "classes", "summary"),
    [
        (
            "a,b",
            lambda n: f"{n % 2},{int(n % 3 == 0)}",
            {"(no label)": 14, "a": 21, "b": 14},
            "42 images with 2 labels",
        ),
        ("mass", lambda n: n / 4 + 5, {"from 5.0": 21, "from 10.2": 21}, "42 images with mass from 5 to 15.25"),
    ],
)
def test_inspect_counts_several_labels_and_numbers(header, cell, classes, summary, tmp_path):
    data = tiny.write_classes(tmp_path / "data", ["x"], range(42))
    (data / "t.csv").write_text(f"id,{header}\n" + "".join(f"0_{n},{cell(n)}\n" for n in range(42)))
    config = build_config({"data.size": [16, 32], "data.resize": "pad"})
    report, _ = inspect_dataset(data, config, tmp_path / "out")
    assert [sum(counts.values()) for counts in report["classes"].values()] == list(classes.values())
    assert format_audit_summary(report).startswith(summary)


def test_a_name_that_no_font_can_draw_is_shown_by_its_codes(capsys):
    assert figures.format_label("é\U000e0041\U000f0001").endswith("<F0001>")
    assert "No installed font" in capsys.readouterr().err
