from datetime import datetime, timedelta

import grouped
import numpy as np
import pytest
import tiny
from grouped import count_divided_groups, generate_stained_patches, generate_unrelated_images, write_groups, write_table
from PIL import ExifTags, Image

from pipeline import UserError
from pipeline.common.cache import open_cache
from pipeline.config import Config
from pipeline.config.loading import build_config
from pipeline.data import bursts
from pipeline.data.audit import audit_dataset, format_audit_summary, list_audit_problems
from pipeline.data.dataset import check_trainable, load_dataset
from pipeline.data.splits import split_dataset
from pipeline.services.inspect import inspect_dataset


def split_source(source, **settings):
    config = build_config({f"data.{key}": value for key, value in settings.items()})
    with open_cache(config) as cache:
        return split_dataset(load_dataset(source, config, cache), config)


def assert_groups_recovered(result, group_by_path, origin):
    true_groups = [group_by_path[sample.path] for sample in result.dataset.samples]
    assert len(set(zip(true_groups, result.group_ids))) == len(set(true_groups))
    assert result.group_summary["count"] >= 0.7 * len(set(true_groups))
    assert count_divided_groups(result.dataset.samples, group_by_path) == 0
    assert {sample.split for sample in result.dataset.samples} == {"train", "val", "test"}
    assert result.group_summary["source"] == "inferred"
    assert origin in result.group_summary["description"]


@pytest.mark.parametrize(
    ("template", "generate", "origin"),
    [
        ("{label}/{token}.png", grouped.generate_burst, "content"),
        ("{label}/IMG_{number}.png", grouped.generate_burst, "consecutive file numbers"),
        ("{label}/take{frame}_{number}.png", grouped.generate_burst, "consecutive file numbers"),
        ("{label}/Q{group}_{token}.png", generate_stained_patches, "a part of the file name"),
        ("{label}/{token}-Q{group}.png", generate_stained_patches, "a part of the file name"),
        ("{label}/patient_{group}_{frame}.png", generate_unrelated_images, "'patient_0' in the paths"),
        ("{label}/S-{group}/{frame}.png", generate_unrelated_images, "directories such as 'S-0'"),
    ],
)
def test_groups_are_inferred_from_paths_and_content(template, generate, origin, tmp_path):
    group_by_path = write_groups(tmp_path, template, generate, group_count=24)
    assert_groups_recovered(split_source(tmp_path), group_by_path, origin)


@pytest.mark.parametrize(
    ("column", "generate", "get_cell"),
    [
        ("tray", generate_stained_patches, lambda _, group: f"t{group}"),
        ("Patient ID", generate_unrelated_images, lambda _, group: group),
        ("seq_id", generate_unrelated_images, lambda index, group: "" if index % 6 else f"s{group}"),  # merged cells
    ],
)
def test_groups_are_inferred_from_a_column(column, generate, get_cell, tmp_path):
    group_by_path = write_groups(tmp_path, "images/{token}.png", generate)
    table = write_table(tmp_path / "labels.csv", group_by_path, **{column: get_cell})
    assert_groups_recovered(split_source(table), group_by_path, f"the column {column!r}")


def test_groups_are_inferred_from_capture_times(tmp_path):
    group_by_path = write_groups(tmp_path, "{label}/{token}.jpg", generate_stained_patches)
    for index, (path, group) in enumerate(group_by_path.items()):
        exif = Image.Exif()
        capture_time = datetime(2020, 1, 1) + timedelta(minutes=group, seconds=index % 6)
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{capture_time:%Y:%m:%d %H:%M:%S}"
        Image.open(tmp_path / path).copy().save(tmp_path / path, exif=exif)
    assert_groups_recovered(split_source(tmp_path), group_by_path, "EXIF times")


def test_long_bursts_are_found_across_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(bursts, "_MAX_LEAF_SIZE", 200)
    group_by_path = write_groups(tmp_path, "{label}/{token}.png", group_count=10, group_size=70)
    assert_groups_recovered(split_source(tmp_path), group_by_path, "content")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("template", ["{label}/Q{group}_{frame}.png", "{label}/IMG_{number}.png"])
def test_no_groups_are_invented_for_unrelated_images(template, seed, tmp_path):
    write_groups(tmp_path, template, generate_unrelated_images, group_count=4 + 8 * seed, seed=seed)
    result = split_source(tmp_path)
    assert (result.group_summary["source"], result.group_summary["cautions"]) == ("none", [])
    assert result.dataset.samples == split_source(tmp_path, infer_groups=False).dataset.samples


@pytest.mark.parametrize(
    ("template", "group_count"), [("{label}/{word}/{frame}.png", 16), ("{label}/breed{group}/{frame}.png", 6)]
)
def test_subclasses_are_reported_but_not_held_out(template, group_count, tmp_path):
    group_by_path = write_groups(tmp_path, template, generate_stained_patches, group_count, group_size=15)
    result = split_source(tmp_path, layout="classes")
    train_samples = [sample for sample in result.dataset.samples if sample.split == "train"]
    assert len({group_by_path[sample.path] for sample in train_samples}) == group_count
    assert result.group_summary["source"] == "none"
    assert "directories such as" in list_audit_problems(audit_dataset(result.dataset, result.group_summary))[-1]


def test_two_clips_in_a_class_give_a_caution_and_a_trainable_split(tmp_path):
    write_groups(tmp_path, "{label}/clip{group}_{frame}.png", generate_unrelated_images, group_count=4)
    result = split_source(tmp_path)
    check_trainable(result.dataset, Config().data)
    assert "'clip0'" in result.group_summary["cautions"][0]


def test_a_declared_group_wins_and_few_groups_are_reported(tmp_path):
    write_groups(tmp_path, "{label}/clip{group}_f{frame}.png", group_size=4)
    result = split_source(tmp_path, group_pattern=r"_f(\d)", near_duplicates="ignore")
    summary = result.group_summary
    assert (summary["source"], summary["count"], summary["scarce_classes"]) == ("declared", 4, {"ant": 4, "bee": 4})
    assert "ant (4), bee (4)" in list_audit_problems(audit_dataset(result.dataset, summary))[-1]


def test_a_group_pattern_with_a_slash_matches_the_path(tmp_path):
    group_by_path = write_groups(tmp_path, "{label}/{word}/{frame}.png", generate_unrelated_images)
    result = split_source(tmp_path, group_pattern="/([^/]+)/", layout="classes")
    assert result.group_summary["count"] == 16
    assert count_divided_groups(result.dataset.samples, group_by_path) == 0
    with pytest.raises(UserError, match="gives no group for 90 of 96 images"):
        split_source(tmp_path, group_pattern="/(kinda)/", layout="classes")


def test_blank_cells_in_a_declared_column_are_refused(tmp_path):
    group_by_path = write_groups(tmp_path, "images/{number}.png", generate_unrelated_images, group_count=6)
    table = write_table(tmp_path / "labels.csv", group_by_path, ward=lambda index, group: "" if index % 6 else group)
    with pytest.raises(UserError, match=r"'ward' .* is blank for 30 of 36 images"):
        split_source(table, group_column="ward")


def test_divided_groups_are_counted_and_predefined_splits_can_be_ignored(tmp_path):
    group_by_path = write_groups(tmp_path, "images/{token}.png", generate_unrelated_images)
    table = write_table(
        tmp_path / "labels.csv",
        group_by_path,
        patient=lambda _, group: group,
        split=lambda index, group: "test" if index % 6 == 0 and group < 5 else "train",
    )
    result = split_source(table)
    assert sum(sample.split == "test" for sample in result.dataset.samples) == 5
    assert result.group_summary["divided_count"] == 5
    assert "divide 5 of the groups" in "".join(list_audit_problems(audit_dataset(result.dataset, result.group_summary)))
    assert_groups_recovered(split_source(table, predefined_splits="ignore"), group_by_path, "'patient'")


def test_the_error_for_a_class_only_in_test_names_the_setting(tmp_path):
    tiny.write_classes(tmp_path / "train", ["ant", "bee"], range(8))
    tiny.write_classes(tmp_path / "test", ["ant", "bee", "cat"], range(8, 16))
    with pytest.raises(UserError, match=r"data\.predefined_splits=ignore"):
        check_trainable(split_source(tmp_path).dataset, Config().data)
    check_trainable(split_source(tmp_path, predefined_splits="ignore").dataset, Config().data)


@pytest.mark.parametrize("rare_group", range(4))
def test_a_class_in_one_mixed_group_gets_training_images(rare_group, tmp_path):
    group_by_path = write_groups(tmp_path, "images/{number}.png", generate_unrelated_images, 4, group_size=20)
    rows = [
        f"{path},{'cat' if group == rare_group and index % 20 == 0 else 'ant'},{group}"
        for index, (path, group) in enumerate(group_by_path.items())
    ]
    rows[20 * rare_group + 1] = rows[20 * rare_group + 1].replace("ant", "cat")
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,ward", *rows]))
    samples = split_source(tmp_path / "labels.csv", group_column="ward").dataset.samples
    assert {sample.split for sample in samples if sample.label == "cat"} == {"train"}
    assert count_divided_groups(samples, group_by_path) == 0


def test_groups_are_inferred_for_a_numeric_target(tmp_path):
    group_by_path = write_groups(tmp_path, "images/{token}.png", generate_unrelated_images, group_count=40)
    rows = [f"{path},{20 + 1.37 * group:.2f},{group}" for path, group in group_by_path.items()]
    (tmp_path / "labels.csv").write_text("\n".join(["path,age,patient", *rows]))
    assert_groups_recovered(split_source(tmp_path / "labels.csv", label_column="age"), group_by_path, "'patient'")


def test_uniform_images_form_no_groups(tmp_path):
    for index in range(40):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        color = np.random.default_rng(index).integers(0, 256, 3)
        Image.new("RGB", (8, 8), tuple(color.tolist())).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    assert split_source(tmp_path).group_summary["count"] == 40


def test_inspect_shows_the_groups(tmp_path):
    group_by_path = write_groups(tmp_path / "data", "{label}/{token}.png")
    report, paths = inspect_dataset(tmp_path / "data", build_config(), tmp_path / "out")
    assert report["groups"]["description"] in format_audit_summary(report)
    assert [len({group_by_path[path] for path in example}) for example in report["groups"]["examples"]] == [1] * 5
    assert tmp_path / "out/groups.png" in paths
