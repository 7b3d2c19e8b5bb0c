"""Labels and splits inferred from directory names and file names."""

import shutil

import numpy as np
import pytest
from PIL import Image
from planted import create_images, discover_manifest, read_annotations, write_file
from tiny import generate_image

from pipeline import UserError
from pipeline.common.errors import Setting


@pytest.mark.parametrize(
    "patterns",
    [
        {"train": "training_set/{c}/{n}.jpg", "test": "test_set/{c}/{n}.jpg"},
        {"train": "seg_train/seg_train/{c}/{n}.jpg", "test": "seg_test/seg_test/{c}/{n}.jpg"},
        {"train": "a/b/PlantTrainSet/{c}/{n}.jpg", "val": "a/b/PlantValidSet/{c}/{n}.jpg"},
        {"train": "plants_train/{c}/{n}.jpg", "test": "Final_Test/images/{c}/{n}.jpg"},
        {"train": "first/train/{c}/{n}.jpg", "test": "second/test/{c}/{n}.jpg"},
        {"train": "{c}/train/{n}.jpg", "val": "{c}/val/{n}.jpg", "test": "{c}/test/{n}.jpg"},
        {"train": "{c}_train/{n}.jpg", "test": "{c}_test/{n}.jpg"},
        {"train": "{c}/{n}.jpg", "test": "test/{c}/{n}.jpg"},
        {"train": "Plants/{c}/{n}.jpg", "val": "validation/{c}/{n}.jpg"},
        {"train": "test_project/train/{c}/{n}.jpg", "val": "test_project/val/{c}/{n}.jpg"},
        {"train": "train/{c}/images/{n}.jpg", "test": "test/{c}/images/{n}.jpg"},
        {"train": "train/{c}/{n}.jpg", "test": "test/{c}_test{n}.jpg"},
        {"train": "train/{c}.{n}.jpg", "test": "test/{c}.{n}.jpg"},
        {"train": "train_{c}_{n}.jpg", "test": "test_{c}_{n}.jpg"},
        {"train": "images/{c} ({n}).jpg"},
        {"train": "photos/{n}_{c}.jpg"},
        {"train": "batch_{k}{n}/{c}/{n}.jpg"},
        {"train": "{c}/day{n}/{n}.jpg"},
        {"train": "test/{c}/{n}.jpg"},
    ],
    ids=lambda patterns: " ".join(patterns.values()),
)
def test_labels_and_splits_are_inferred_from_paths(patterns, tmp_path):
    expected = {}
    for split, pattern in patterns.items():
        expected |= create_images(tmp_path, pattern, split)
    assert read_annotations(tmp_path) == expected


@pytest.mark.parametrize(
    "classes",
    [
        ("bus", "car", "train"),
        ("valid", "invalid"),
        ("bullet_train", "steam_train"),
        ("beaker", "bullet train", "test_tube"),
        ("test_negative", "test_positive"),
        ("drawing", "photo"),
        ("mask", "no_mask"),
        ("bottles", "labels"),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("splits", [[""], ["train", "test"]])
def test_class_names_that_resemble_keywords_remain_classes(classes, splits, tmp_path):
    expected = {}
    for split in splits:
        for label in classes:  # every class uses the same file names
            expected |= create_images(
                tmp_path, f"{split}/{label}/{{n}}.jpg".lstrip("/"), split or "train", classes=(label,)
            )
    assert read_annotations(tmp_path) == expected


@pytest.mark.parametrize("train_pattern", ["train/{c}/{n}.jpg", "{c}/{n}.jpg", "train/{c}.{n}.jpg"])
@pytest.mark.parametrize(
    "test_directory", ["test", "test1", "plants_test", "Testing Images", "test/test", "test/unknown", "test/images"]
)
def test_unlabelled_test_directory_is_excluded_and_reported(train_pattern, test_directory, tmp_path):
    expected = create_images(tmp_path, train_pattern)
    create_images(tmp_path, test_directory + "/{n}.jpg")
    assert read_annotations(tmp_path) == expected
    assert f"12 images in {test_directory} have no labels and are set aside." in discover_manifest(tmp_path).notes


@pytest.mark.parametrize(
    ("patterns", "settings", "classes"),
    [
        (["north/{c}/{n}.jpg", "south/{c}/{n}.jpg"], {"layout": "folders"}, {"north", "south"}),
        (["north/{c}/{n}.jpg", "south/{c}/{n}.jpg"], {"label_pattern": "([^/]+)/[^/]+$"}, {"fern", "moss", "reed"}),
        (["day1/{c}_{n}.jpg", "day2/{c}_{n}.jpg"], {"layout": "names"}, {"fern", "moss", "reed"}),
        (["day1/{c}_{n}.jpg", "day2/{c}_{n}.jpg"], {"layout": "folders"}, {"day1", "day2"}),
        ([f"{a}/{s}/{{c}}/{{n}}.jpg" for a in "ab" for s in ("train", "test")], {"layout": "classes"}, {"a", "b"}),
        (["{c}/{n}.jpg", "{n}.jpg"], {"layout": "classes"}, {"fern", "moss", "reed"}),
        (["IMG_{n}.jpg", "DSC_{n}.jpg"], {"layout": "names"}, {"IMG", "DSC"}),
        (["images/{n}.jpg", "batch2/{n}.jpg"], {"layout": "classes"}, {"images", "batch2"}),
    ],
)
def test_ambiguous_layout_error_suggests_a_working_setting(patterns, settings, classes, tmp_path):
    for pattern in patterns:
        create_images(tmp_path, pattern)
    with pytest.raises(UserError) as error_info:
        read_annotations(tmp_path)
    ((key, value),) = settings.items()
    assert Setting(f"data.{key}", value) in error_info.value.parts
    assert {label for label, _ in read_annotations(tmp_path, **settings).values()} == classes


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{c}/images/{n}.png", "{c}/lung masks/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}_mask.png"),
        ("{c}/{n}.png", "{c}/masks/{n}.png"),
        ("{c}/{n}.jpg", "segmentations/{c}/{n}.png"),
        ("images/{c}/{n}.jpg", "masks/{c}/{n}.png"),
        ("train/{c}/{n}.jpg", "train_masks/{n}_mask.gif"),
    ],
)
def test_masks_are_excluded_and_reported(images, masks, tmp_path):
    expected = create_images(tmp_path, images)
    mask_files = create_images(tmp_path, masks)
    assert read_annotations(tmp_path) == expected
    assert {entry.path for entry in discover_manifest(tmp_path).excluded if "mask" in entry.reason} == mask_files.keys()


def test_mask_directory_next_to_classes_is_detected_by_color_count(tmp_path):
    for directory in ("masks", "a", "b"):
        (tmp_path / directory).mkdir()
    for index, label in enumerate("ababab"):
        generate_image(0, index).save(tmp_path / label / f"{index}.png")
        Image.fromarray(np.tri(24, k=index, dtype=np.uint8) * 255).save(tmp_path / f"masks/{index}.png")
    assert {label for label, _ in read_annotations(tmp_path).values()} == {"a", "b"}


@pytest.mark.parametrize("copy", ["Plants/Plants", "Plants/backup/old", "plants copy"])
def test_copy_of_the_data_is_excluded(copy, tmp_path):
    expected = create_images(tmp_path / "data", "Plants/{c}/{n}.jpg")
    shutil.move(shutil.copytree(tmp_path / "data/Plants", tmp_path / "copy"), tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "data" / copy)
    assert read_annotations(tmp_path / "data") == expected
    assert [entry.reason[:21] for entry in discover_manifest(tmp_path / "data").excluded] == [
        "in a copy of the data"
    ] * 12


def test_error_names_a_subdirectory_that_repeats_the_classes(tmp_path):
    create_images(tmp_path, "{c}/{n}.jpg")
    create_images(tmp_path, "more/{c}/x{n}.jpg")
    with pytest.raises(UserError, match=r"more contains fern, moss, reed again"):
        read_annotations(tmp_path)


@pytest.mark.parametrize("sibling", ["docs", "unlabeled"])
def test_wrapper_next_to_an_unrelated_directory_is_not_a_class(sibling, tmp_path):
    expected = create_images(tmp_path, "Plants/{c}/{n}.jpg")
    write_file(tmp_path, f"{sibling}/1.png")
    assert read_annotations(tmp_path) == expected
    (tmp_path / sibling).rename(tmp_path / "holiday")
    with pytest.raises(UserError, match="or the subdirectories of 'Plants'"):
        read_annotations(tmp_path)


def test_class_directory_without_supported_images_is_reported(tmp_path):
    expected = create_images(tmp_path, "{c}/{n}.jpg")
    write_file(tmp_path, "fern/run.json", '{"camera": 2}')
    write_file(tmp_path, "scans/1.nii")
    write_file(tmp_path, "earlier/run.json", '{"format": 1, "data": "x"}')
    write_file(tmp_path, "earlier/plot.png")
    assert read_annotations(tmp_path) == expected
    manifest = discover_manifest(tmp_path)
    assert "so are not classes: scans." in manifest.notes[1]
    assert manifest.excluded == [("scans/1.nii", "not an image in a supported format", True)]
