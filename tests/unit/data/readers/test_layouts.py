"""Reading directories, tables and archives of real images into a manifest."""

import shutil

import pytest
from tiny import generate_image, write_classes

from pipeline import UserError
from pipeline.config import DataConfig
from pipeline.data.labels import select_classes
from pipeline.data.manifest import Sample
from pipeline.data.readers.layouts import read_manifest


def read_samples(source, **settings):
    samples = read_manifest(source, DataConfig(**settings)).samples
    return sorted((sample.path.rpartition("/")[2], sample.label, sample.split) for sample in samples)


def test_hidden_and_system_files_are_ignored(tmp_path):
    write_classes(tmp_path, ["a b", "猫$"], [0])
    write_classes(tmp_path, ["__MACOSX", ".ipynb_checkpoints"], [1])
    for name in ("._0_0.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "a b" / name).write_text("x")
    generate_image(0, 2).save(tmp_path / "a b/UPPER.JPG", "PNG")
    assert read_samples(tmp_path) == [("0_0.png", "a b", ""), ("1_0.png", "猫$", ""), ("UPPER.JPG", "a b", "")]


@pytest.mark.parametrize("archive_format", [None, "zip", "xztar"])
def test_split_directories_are_found_in_a_wrapper_or_an_archive(archive_format, tmp_path):
    write_classes(tmp_path / "top/wrapper/TRAIN", ["a", "b"], [0])
    write_classes(tmp_path / "top/wrapper/Valid", ["b"], [1])
    source = tmp_path / "top"
    if archive_format:
        source = tmp_path / shutil.make_archive(tmp_path / "packed", archive_format, source)
    assert read_samples(source) == [("0_0.png", "a", "train"), ("0_1.png", "b", "val"), ("1_0.png", "b", "train")]


def test_food101_layout_is_read(tmp_path):
    write_classes(tmp_path / "images", ["pie", "rib"], [0])
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/train.txt").write_text("pie/0_0\n")
    (tmp_path / "meta/test.txt").write_text("rib/1_0\r\n")
    assert read_samples(tmp_path) == [("0_0.png", "pie", "train"), ("1_0.png", "rib", "test")]


@pytest.fixture
def table_file(tmp_path):
    write_classes(tmp_path, ["photos"], [0, 1])
    return tmp_path / "labels.csv"


@pytest.mark.parametrize(
    "content",
    [
        "path,label\nphotos/0_0.png,é\nphotos/0_1.png,3\n".encode(),
        "id;breed\r\n0_0;é\r\n;\r\n\r\n0_1;3.0\r\n".encode("utf-8-sig"),
        "File Name\tCLASS\n0_0.PNG\té\n0_1.png\t3".encode("utf-16"),
        'My photos,\n\n Path , Label \nphotos\\0_0.png , é \n"C:\\me\\photos\\0_1.png","3"\n'.encode(),
    ],
)
def test_table_encodings_and_dialects_are_read(content, table_file):
    table_file.write_bytes(content)
    assert read_samples(table_file) == read_samples(table_file.parent) == [("0_0.png", "é", ""), ("0_1.png", "3", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\n0_0.png,é".encode("cp1252"), "line 2 is not UTF-8"),
        (b"path,colour,shape\n0_0.png,red,round", "data.label_column"),
        (b"0_0.png,a,x\n0_1.png,b,x", "no header"),
        (b"path,label,split\n0_0.png,a,holdout", "line 2: the split is 'holdout'"),
        (b"path,label\nelse.png,a", "data.image_folder"),
    ],
)
def test_invalid_table_error_gives_the_cause(content, message, table_file):
    table_file.write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_samples(table_file)


def test_class_directory_next_to_a_split_requires_a_layout(tmp_path):
    write_classes(tmp_path / "train", ["a", "b"], [0])
    write_classes(tmp_path, ["extra"], [1])
    with pytest.raises(UserError, match=r"data\.layout=splits"):
        read_samples(tmp_path)
    assert len(read_samples(tmp_path, layout="splits")) == 2


def test_classes_are_selected_excluded_renamed_and_merged():
    samples = [Sample(name, name) for name in ("009.bear", "cat", "dog", "wolf")]

    def select_labels(**settings):
        return [sample.label for sample in select_classes(samples, DataConfig(**settings))]

    assert select_labels(classes=["bear", "cat"]) == ["bear", "cat"]
    assert select_labels(exclude=["cat"], rename={"wolf": "dog"}) == ["009.bear", "dog", "dog"]
    with pytest.raises(UserError, match="Did you mean 'wolf'"):
        select_labels(exclude=["wolff"])
