import io
import json
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from planted import CLASSES, create_images, discover_manifest, read_annotations, write_file, write_table

from pipeline.common.errors import UserError
from pipeline.config.loading import build_config, parse_overrides
from pipeline.data.manifest import NoLabelsError
from pipeline.data.readers.archive import extract_archive


def write_coco(root, expected, has_boxes=False):
    images = [{"id": 90 - index, "file_name": path, "seq_id": f"s{index // 2}"} for index, path in enumerate(expected)]
    annotations = [
        {"image_id": 90 - index, "category_id": CLASSES.index(label) + 7}
        | ({"bbox": [0, 0, 1, 1]} if has_boxes else {})
        for index, (label, _) in enumerate(expected.values())
        if label
    ]
    categories = [{"id": index + 7, "name": name} for index, name in enumerate(CLASSES)]
    document = {"annotations": annotations[::-1], "categories": categories, "images": images}
    write_file(root, "instances.json", json.dumps(document))


@pytest.mark.parametrize("has_boxes", [False, True])
def test_coco_is_joined_by_id(tmp_path, has_boxes):
    expected = create_images(tmp_path, "images/{n}.jpg")
    write_file(tmp_path, "images/empty.jpg")
    with_empty = expected | {"images/empty.jpg": ("", "train")}
    write_coco(tmp_path, with_empty, has_boxes)
    assert read_annotations(tmp_path) == (with_empty if has_boxes else expected)
    assert discover_manifest(tmp_path).attributes["seq_id"]["images/3.jpg"] == "s1"


def test_coco_category_without_a_name_is_refused(tmp_path):
    write_coco(tmp_path, create_images(tmp_path, "images/{n}.jpg"))
    write_file(tmp_path, "instances.json", (tmp_path / "instances.json").read_text().replace('"fern"', "null"))
    with pytest.raises(UserError, match="category without a name"):
        discover_manifest(tmp_path)


@pytest.mark.parametrize("directories", ["{split}/{kind}", "{kind}/{split}", "{split}"])
def test_yolo_files_give_image_level_labels(tmp_path, directories):
    expected = {}
    write_file(tmp_path, "data.yaml", "names: [fern, moss, reed]")
    for split in ("train", "val"):
        for index in range(8):
            indices = [bit for bit in range(3) if (index + (split == "val")) >> bit & 1]
            path = f"{directories.format(split=split, kind='images')}/{index}.jpg"
            write_file(tmp_path, path)
            boxes = "".join(f"{bit} 0.5 0.5 0.1 0.2\n" for bit in indices * 2)
            write_file(tmp_path, f"{directories.format(split=split, kind='labels')}/{index}.txt", boxes)
            expected[path] = ("|".join(CLASSES[bit] for bit in indices), split)
    assert read_annotations(tmp_path) == expected


def test_embedded_images_are_extracted_with_their_class_names(tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": CLASSES}}}})}
    for split in ("train", "test"):
        rows = [
            {"image": {"bytes": f"{CLASSES[n % 3]} {split}".encode(), "path": None}, "label": n % 3} for n in range(6)
        ]
        table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata)
        pyarrow.parquet.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
    manifest = discover_manifest(tmp_path)
    assert len(manifest.samples) == 12
    assert all(
        (manifest.root / sample.path).read_text() == f"{sample.label} {sample.split}" for sample in manifest.samples
    )


def test_parquet_table_of_paths(tmp_path):
    expected = create_images(tmp_path, "images/{n}.jpg")
    rows = [{"path": path, "label": label} for path, (label, _) in expected.items()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "index.parquet")
    assert read_annotations(tmp_path) == read_annotations(tmp_path / "index.parquet") == expected


def test_manifest_with_cloud_paths(tmp_path):
    expected = create_images(tmp_path, "photos/{n}.jpg")
    records = [
        {"source-ref": f"s3://bucket/project/{path}", "job": 1, "job-metadata": {"class-name": label}}
        for path, (label, _) in expected.items()
    ]
    write_file(tmp_path, "manifests/output.manifest", "\n".join(map(json.dumps, records)))
    assert read_annotations(tmp_path) == expected


def test_signed_lists_and_columns_give_the_same_label_sets(tmp_path):
    signs = {f"{index:04}": [1 if index >> bit & 1 else -1 for bit in range(3)] for index in range(16)}
    for name in signs:
        write_file(tmp_path, f"lists/images/{name}.jpg")
        write_file(tmp_path, f"columns/images/{name}.jpg")
    for bit, label in enumerate(CLASSES):
        write_table(tmp_path, f"lists/{label}_train.txt", [], [(name, row[bit]) for name, row in signs.items()])
    write_table(tmp_path, "columns/attributes.csv", ["id", *CLASSES], [(name, *row) for name, row in signs.items()])
    annotations = read_annotations(tmp_path / "lists")
    assert annotations == read_annotations(tmp_path / "columns")
    assert annotations["images/0005.jpg"] == ("fern|reed", "train")


def test_formula_without_a_stored_value_is_refused(tmp_path):
    rows = [[path, label] for path, (label, _) in create_images(tmp_path, "{c}/{n}.jpg").items()]
    rows[2][1] = "=B2"
    write_table(tmp_path, "sheet.xlsx", ["path", "label"], rows)
    with pytest.raises(UserError, match="B4 is a formula with no stored value"):
        discover_manifest(tmp_path)


@pytest.mark.parametrize("mask_pattern", ["test/{c}/{n}.png", "ground_truth/{c}/{n}_mask.png"])
def test_masks_are_paired_with_their_photos(tmp_path, mask_pattern):
    rng = np.random.default_rng(0)
    expected = {}
    for label in CLASSES:
        for index in range(3):
            photo, mask = f"test/{label}/{index}.jpg", mask_pattern.format(c=label, n=index)
            for path, pixels in ((photo, rng.integers(40, 60, (32, 32))), (mask, np.eye(32) * 255 * (index % 2))):
                write_file(tmp_path, path)
                Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / path)
            expected[photo] = mask
    manifest = discover_manifest(tmp_path)
    assert manifest.mask_paths == expected
    assert {sample.path for sample in manifest.samples} == expected.keys()


def test_prices_are_not_classes(tmp_path):
    paths = create_images(tmp_path, "{n}.jpg", images_per_class=50)
    write_table(tmp_path, "labels.csv", ["path", "target"], [(path, 900 + 37 * n) for n, path in enumerate(paths)])
    with pytest.raises(UserError, match=r"150 different whole numbers.*task=number"):
        discover_manifest(tmp_path)


def test_one_training_class_means_anomaly(tmp_path):
    create_images(tmp_path, "train/{c}/{n}.jpg", classes=("fern",))
    create_images(tmp_path, "test/{c}/{n}.jpg")
    assert discover_manifest(tmp_path).choices == {"task": "anomaly", "data.normal_class": "fern"}
    assert discover_manifest(tmp_path, predefined_splits="ignore").choices == {"task": "single"}


def test_directory_without_labels_is_normal_only_for_the_anomaly_task(tmp_path):
    create_images(tmp_path, "{n}.jpg")
    with pytest.raises(NoLabelsError, match=r"stagefit label .* --run DIR"):
        discover_manifest(tmp_path)
    assert [sample.label for sample in discover_manifest(tmp_path, "anomaly").samples] == ["good"] * 12


def test_shift_jis_name_is_not_cut_at_a_backslash_byte(tmp_path):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zip_file:
        zip_file.writestr("QQQQ/1.jpg", "x")
    (tmp_path / "a.zip").write_bytes(content.getvalue().replace(b"QQQQ", "表面".encode("cp932")))
    extract_archive(tmp_path / "a.zip", tmp_path / "output")
    assert (tmp_path / "output/表面/1.jpg").is_file()


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("data.exclude", "NULL", ("NULL",)),
        ("data.exclude", "#N/A", ("#N/A",)),
        ("data.exclude", "[NULL, b]", ("NULL", "b")),
        ("data.rename", "{NULL: other}", {"NULL": "other"}),
        ("data.label_separator", "|", "|"),
        ("data.label_separator", '" "', " "),
        ("data.label_pattern", "[0-9]+_([a-z]+)", "[0-9]+_([a-z]+)"),
        ("data.label_column", "Q1: kind #2", "Q1: kind #2"),
        ("data.label_column", "null", None),
        ("data.size", "[64, 32]", (64, 32)),
    ],
)
def test_override_is_read_by_its_settings_type(key, text, expected):
    config = build_config(parse_overrides(None, [f"{key}={text}"]))
    assert getattr(config.data, key.removeprefix("data.")) == expected
