"""Labels and splits read from tables."""

import json

import openpyxl
import pytest
from planted import CLASSES, create_images, discover_manifest, read_annotations, write_file, write_table

from pipeline import UserError
from pipeline.common.errors import Setting
from pipeline.data.corrections import read_corrections
from pipeline.data.readers.walk import get_basename, get_stem


def make_rows(expected, format_path=get_basename):
    return [(format_path(path), label) for path, (label, _) in expected.items()]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "jsonl", "json", "xlsx"])
@pytest.mark.parametrize("format_path", [str, get_basename, get_stem])
def test_every_format_is_read_when_discovered_or_passed(suffix, format_path, tmp_path):
    expected = create_images(tmp_path, "images/leaf{n}.jpg", classes=("fern", "peat moss", "é"))
    write_table(tmp_path, f"labels.{suffix}", ("image", "label"), make_rows(expected, format_path))
    assert read_annotations(tmp_path) == read_annotations(tmp_path / f"labels.{suffix}") == expected


@pytest.mark.parametrize(
    ("header", "make_cells"),
    [
        (("class_id", "class_name"), lambda label: (CLASSES.index(label), label)),
        (("label", "label_name"), lambda label: (CLASSES.index(label), label)),
        (("plant_code", "plant"), lambda label: (CLASSES.index(label) + 7, label)),
        (CLASSES, lambda label: [float(label == name) for name in CLASSES]),
        (CLASSES, lambda label: ["TRUE" if label == name else "FALSE" for name in CLASSES]),
        (CLASSES, lambda label: ["1" if label == name else "" for name in CLASSES]),
        ((*CLASSES, "site"), lambda label: [*(int(label == name) for name in CLASSES), "north"]),
        (("annotator", "choice", "lead_time"), lambda label: (1, label, 2.5)),
        (("label",), lambda label: [json.dumps({"choices": [label]})]),
        (("tags",), lambda label: [repr([label])]),
    ],
)
def test_label_column_is_detected(header, make_cells, tmp_path):
    expected = create_images(tmp_path, "images/{n}.jpg")
    write_table(
        tmp_path, "t.csv", ("image", *header), [(path, *make_cells(label)) for path, label in make_rows(expected)]
    )
    assert read_annotations(tmp_path) == expected


def test_nested_json_uses_annotations_not_predictions(tmp_path):
    expected = create_images(tmp_path, "images/leaf{n}.jpg")
    tasks = [
        {
            "id": 1,
            "data": {"image": f"/data/upload/1/0a1b2c3d-{file}"},
            "predictions": [{"result": [{"value": {"choices": ["moss"]}}]}],
            "annotations": [{"id": 5, "result": [{"type": "choices", "value": {"choices": [label]}}]}],
        }
        for file, label in make_rows(expected)
    ]
    write_file(tmp_path, "export.json", json.dumps(tasks))
    assert read_annotations(tmp_path) == expected


@pytest.mark.parametrize(
    "path_template",
    [
        "C:\\Users\\me\\shoot\\{}",
        "/home/me/old/images/{}",
        "https://example.org/media/{}?token=a.b",
        "/data/local-files/?d=shoot/{}",
        "../input/{}",
    ],
)
def test_paths_from_another_machine_are_resolved(path_template, tmp_path):
    expected = create_images(tmp_path, "images/part{k}{n}/leaf{n}.jpg")
    write_table(
        tmp_path,
        "t.csv",
        ("image", "label"),
        make_rows(expected, lambda path: path_template.format(get_basename(path))),
    )
    assert read_annotations(tmp_path) == expected


def test_row_never_matches_a_file_in_another_directory_or_split(tmp_path):
    expected = create_images(tmp_path, "train/{n}.png")
    create_images(tmp_path, "test/{n}.png")
    rows = make_rows(expected, get_stem)
    (tmp_path / "train/1.png").unlink()
    del expected["train/1.png"]
    for file, template in (("train.csv", "{}"), ("labels.csv", "{}"), ("labels.csv", "/old/train/{}.png")):
        write_table(tmp_path, file, ("id", "label"), [(template.format(image_id), label) for image_id, label in rows])
        assert read_annotations(tmp_path) == read_annotations(tmp_path / file) == expected
        (tmp_path / file).unlink()


def test_split_without_a_directory_uses_the_training_directory(tmp_path):
    train = create_images(tmp_path, "train_images/a{n}.png")
    val = create_images(tmp_path, "train_images/b{n}.png", "val")
    create_images(tmp_path, "test_images/c{n}.png")
    write_table(tmp_path, "train.csv", ("id", "label"), make_rows(train, get_stem))
    write_table(tmp_path, "val.csv", ("id", "label"), make_rows(val, get_stem))
    assert read_annotations(tmp_path) == train | val


def test_test_table_without_images_matches_no_training_image(tmp_path):
    expected = create_images(tmp_path, "train/{n}.png")
    write_table(tmp_path, "train.csv", ("id", "label"), make_rows(expected, get_stem))
    write_table(tmp_path, "test.csv", ("id",), [(index,) for index in range(5)])
    assert read_annotations(tmp_path) == expected


@pytest.mark.parametrize(
    ("column", "train_value", "held_out_value", "split"),
    [
        ("is_valid", "False", "True", "val"),
        ("is_test", 0, 1, "test"),
        ("is_training_img", 1, 0, "test"),
        ("Usage", "Training", "PublicTest", "test"),
        ("stage", "TRAIN", "VALIDATE", "val"),
    ],
)
def test_split_column_is_detected(column, train_value, held_out_value, split, tmp_path):
    train = create_images(tmp_path, "images/a{n}.png")
    held_out = create_images(tmp_path, "images/b{n}.png", split)
    cells = [(*row, train_value) for row in make_rows(train)] + [(*row, held_out_value) for row in make_rows(held_out)]
    write_table(tmp_path, "t.csv", ("file", "plant", column), cells)
    assert read_annotations(tmp_path) == train | held_out


def test_worksheet_names_give_the_splits(tmp_path):
    expected_by_split = {split: create_images(tmp_path, split[:2] + "{n}.png", split) for split in ("train", "test")}
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    for split, expected in expected_by_split.items():
        worksheet = workbook.create_sheet(split.title())
        for row in (("image", "label"), *make_rows(expected)):
            worksheet.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert (
        read_annotations(tmp_path)
        == read_annotations(tmp_path / "labels.xlsx")
        == expected_by_split["train"] | expected_by_split["test"]
    )


def test_lists_give_splits_and_directories_give_names_for_class_indices(tmp_path):
    train = create_images(tmp_path, "train/{c}/{n}.jpg")
    val = create_images(tmp_path, "val/v{n}.jpg", "val")
    for file, expected in (("meta/train.txt", train), ("meta/val.txt", val)):
        write_table(tmp_path, file, (), [(path, CLASSES.index(label)) for path, label in make_rows(expected, str)])
    write_table(tmp_path, "meta/classes.csv", ("id", "label"), list(enumerate(CLASSES)))
    assert read_annotations(tmp_path) == train | val


def test_images_missing_from_held_out_lists_are_used_for_training(tmp_path):
    train = create_images(tmp_path, "{c}/a{n}.jpg")
    val = create_images(tmp_path, "{c}/b{n}.jpg", "val")
    write_table(tmp_path, "validation_list.txt", (), [(path,) for path in val])
    assert read_annotations(tmp_path) == train | val
    write_table(tmp_path, "trainval.txt", (), [(path,) for path in train | val])
    assert read_annotations(tmp_path) == train | val


def test_lists_of_several_folds_are_rejected(tmp_path):
    paths = list(create_images(tmp_path, "images/{c}/{n}.jpg"))
    for fold, (train, test) in enumerate([(paths[:6], paths[6:]), (paths[6:], paths[:6])]):
        write_table(tmp_path, f"labels/train{fold}.txt", (), [(path,) for path in train])
        write_table(tmp_path, f"labels/test{fold}.txt", (), [(path,) for path in test])
    with pytest.raises(UserError, match="several folds"):
        read_annotations(tmp_path)


def test_tables_without_labels_are_ignored_and_reported(tmp_path):
    expected = create_images(tmp_path, "{c}/{n}.jpg")
    write_table(tmp_path, "exif.csv", ("file", "width", "camera"), [(get_basename(path), 9, "x") for path in expected])
    write_table(
        tmp_path,
        "sources.csv",
        ("file", "url"),
        [(get_basename(path), f"https://example.org/{path}/") for path in expected],
    )
    write_table(
        tmp_path, "sample_submission.csv", ("file", "label"), [(get_basename(path), "fern") for path in expected]
    )
    (tmp_path / "README.txt").write_bytes("Voilà.\nSee 1.jpg, for one.\nOr not.\n".encode("cp1252"))
    assert read_annotations(tmp_path) == expected
    assert all(file in discover_manifest(tmp_path).notes[-1] for file in ("exif.csv", "sources.csv", "README.txt"))


@pytest.mark.parametrize(
    ("column", "get_label"),
    [
        ("source", lambda index, _: ("field", "studio")[index % 2]),
        ("label", lambda index, label: "moss" if index == 0 else label),
    ],
)
def test_table_that_contradicts_directories_suggests_both_layouts(column, get_label, tmp_path):
    expected = create_images(tmp_path, "{c}/{n}.jpg")
    labels = {path: get_label(index, label) for index, (path, (label, _)) in enumerate(expected.items())}
    write_table(tmp_path, "credits.csv", ("file", column), list(labels.items()))
    with pytest.raises(UserError, match=r"data\.layout=table or data\.layout=classes"):
        read_annotations(tmp_path)
    assert read_annotations(tmp_path, layout="classes") == expected
    assert read_annotations(tmp_path, layout="table") == {path: (label, "train") for path, label in labels.items()}


def test_conflicting_or_incomplete_tables_are_rejected(tmp_path):
    expected = create_images(tmp_path, "images/{n}.jpg")
    write_table(tmp_path, "labels.csv", ("file", "label"), make_rows(expected))
    write_table(tmp_path, "labels_v2.csv", ("file", "label"), [("0.jpg", "reed"), *make_rows(expected)[1:]])
    with pytest.raises(UserError, match=r"disagree: labels\.csv and labels_v2\.csv"):
        read_annotations(tmp_path)
    (tmp_path / "labels_v2.csv").unlink()
    create_images(tmp_path, "images/more{n}.jpg")
    with pytest.raises(UserError, match=r"12 of the 24 images.*data\.layout=table"):
        read_annotations(tmp_path)
    assert read_annotations(tmp_path, layout="table") == expected


@pytest.mark.parametrize("file", ["labels.xls", "labels.xlsx", "imagelabels.mat"])
def test_error_names_an_unreadable_label_file(file, tmp_path):
    create_images(tmp_path, "site{k}{n}/{n}.jpg", images_per_class=1)
    write_file(tmp_path, file)
    with pytest.raises(UserError, match=file):
        read_annotations(tmp_path)


@pytest.mark.parametrize("format_path", [get_basename, get_stem])
@pytest.mark.parametrize("notes", [{3: '"blurry'}, {3: '"blurry', 8: 'about 2"'}])
def test_unclosed_quote_error_gives_the_line_number(format_path, notes, tmp_path):
    rows = make_rows(create_images(tmp_path, "images/{n}.jpg"), format_path)
    lines = [f"{file},{label},{notes.get(index, '')}" for index, (file, label) in enumerate(rows)]
    write_file(tmp_path, "t.csv", "\n".join(["id,label,note", *lines]))
    with pytest.raises(UserError, match="line 5 opens a quote"):
        read_annotations(tmp_path)


def test_multiline_cell_is_not_an_unclosed_quote(tmp_path):
    expected = create_images(tmp_path, "images/{n}.jpg")
    write_table(
        tmp_path, "t.csv", ("id", "label", "note"), [(*row, "blurry,\nand dark, too") for row in make_rows(expected)]
    )
    assert read_annotations(tmp_path) == expected


@pytest.mark.parametrize("header", [("image", "plant", "site"), ("image", "class", "species")])
def test_ambiguous_label_column_error_suggests_a_working_setting(header, tmp_path):
    expected = create_images(tmp_path, "images/{n}.jpg")
    write_table(tmp_path, "t.csv", header, [(*row, "north") for row in make_rows(expected)])
    with pytest.raises(UserError) as error_info:
        read_annotations(tmp_path)
    assert Setting("data.label_column", header[1]) in error_info.value.parts
    assert read_annotations(tmp_path, label_column=header[1]) == expected


def test_ambiguous_file_name_error_suggests_a_working_setting(tmp_path):
    create_images(tmp_path, "large/leaf{n}.jpg")
    expected = create_images(tmp_path, "small/leaf{n}.jpg")
    write_table(tmp_path, "t.csv", ("image", "label"), make_rows(expected))
    with pytest.raises(UserError) as error_info:
        read_annotations(tmp_path / "t.csv")
    assert Setting("data.image_folder", "small") in error_info.value.parts
    assert read_annotations(tmp_path / "t.csv", image_folder="small") == expected


@pytest.mark.parametrize("cell", ["peat moss\0", "\x1b[31mpeat moss\x1b[0m", "peat\tmoss", '"peat \r\nmoss"'])
def test_control_characters_and_a_markdown_fence_are_not_part_of_the_labels(cell, tmp_path):
    expected = create_images(tmp_path, "images/leaf{n}.jpg", classes=("fern", "peat moss"))
    rows = "".join(f"{path},{label}\n" for path, label in make_rows(expected, str)).replace("peat moss", cell, 1)
    table_path = tmp_path / "labels.csv"
    table_path.write_text(f"```csv\npath,label\n{rows}```\n", newline="")
    assert read_annotations(table_path) == expected
    corrections = read_corrections([str(table_path)])
    assert [(path, row.label) for path, row in corrections.items()] == make_rows(expected, str)


def test_control_characters_are_not_part_of_the_labels_in_a_list(tmp_path):
    expected = create_images(tmp_path, "images/leaf{n}.jpg")
    records = [{"image": path, "label": [f"{label}\0"]} for path, label in make_rows(expected, str)]
    (tmp_path / "labels.json").write_text(json.dumps(records))
    assert read_annotations(tmp_path) == expected


@pytest.mark.parametrize("spelling", ["fern.", "ｆｅｒｎ", "fern\u200b"])
def test_another_spelling_of_a_class_is_refused_with_a_rename_to_the_plain_one(spelling, tmp_path):
    expected = create_images(tmp_path, "images/leaf{n}.jpg", classes=("fern", "moss", spelling))
    write_table(tmp_path, "labels.csv", ("image", "label"), make_rows(expected))
    with pytest.raises(UserError, match="differ only in") as error:
        read_annotations(tmp_path)
    assert str(Setting("data.rename", {spelling: "fern"})) in str(error.value)
