"""Task inference from labels, and the errors for labels that do not fit the task."""

import pytest
from planted import discover_manifest, write_file

from pipeline import UserError


@pytest.fixture
def read_labels(tmp_path):
    def read_labels(header, cells, task="auto", delimiter=",", **settings):
        for n in range(len(cells)):
            write_file(tmp_path, f"images/{n}.jpg")
        lines = [f"{n}.jpg{delimiter}{cell}" for n, cell in enumerate(cells)]
        write_file(tmp_path, "t.csv", "\n".join([f"image{delimiter}{header}", *lines]))
        manifest = discover_manifest(tmp_path / "t.csv", task, **settings)
        inferred_settings = {key.removeprefix("data."): value for key, value in manifest.choices.items()}
        assert (
            discover_manifest(tmp_path / "t.csv", **settings | inferred_settings).samples == manifest.samples
        )  # as a run reads it later
        return manifest.choices["task"], [sample.label for sample in manifest.samples]

    return read_labels


@pytest.mark.parametrize(
    ("header", "cells", "task", "labels"),
    [
        ("rust,miner", ["1,0", "1,1", "0,0"], "multi", ["rust", "miner|rust", ""]),
        ("rust,miner", ["1,0", "0,1", ","], "single", ["rust", "miner"]),
        ("label", ["rust", "scab", "scab rust", ""], "multi", ["rust", "scab", "rust|scab", ""]),
        ("label", ["leaf rust|scab", "scab"], "multi", ["leaf rust|scab", "scab"]),
        ("label", ['"rust, scab"', "scab", "rust"], "multi", ["rust|scab", "scab", "rust"]),
        ("label", ["\"['b', 'a']\"", "[]"], "multi", ["a|b", ""]),
        ("tags", ["a b", "a c", "b c", "a b c"], "multi", ["a|b", "a|c", "b|c", "a|b|c"]),
        ("label", ["hot dog", "dog", "cat"], "single", ["hot dog", "dog", "cat"]),
        ("label", ['"tench, Tinca"', '"cock, Gallus"'], "single", ["tench, Tinca", "cock, Gallus"]),
        ("label", ["A+", "A-", "C++"], "single", ["A+", "A-", "C++"]),
        ("size", ["2.5mm", "3mm"], "single", ["2.5mm", "3mm"]),
        ("grade", ["1", "2.0", "-3"], "single", ["1", "2", "-3"]),
        ("mass", ["1 234.5", '"12,000.25"', "\u22122"], "number", ["1234.5", "12000.25", "-2.0"]),
        ("mass,Remarks", ["1.5,", "2,torn"], "number", ["1.5", "2.0"]),
        ("mass", ["1", "2.5", "", "-3e-1"], "number", ["1.0", "2.5", "-0.3"]),
    ],
)
def test_the_task_is_inferred(header, cells, task, labels, read_labels):
    assert read_labels(header, cells) == (task, labels)


def test_names_of_two_words_each_stay_classes(read_labels):
    names = [f"{color} {fruit}" for color in ("red", "green", "gold") for fruit in ("apple", "pear", "plum")]
    assert read_labels("label", names) == ("single", names)


def test_the_settings_override_the_inference(read_labels):
    assert read_labels("grade", ["1", "2"], "number") == ("number", ["1.0", "2.0"])
    assert read_labels("mass", ["1 kg", "2.5 kg", "?"], "number", exclude=["?"]) == ("number", ["1.0", "2.5"])
    assert read_labels("mass", ["1,5", "2,25"], delimiter=";") == ("number", ["1.5", "2.25"])
    assert read_labels("version", ["1.1", "1.2"], "single") == ("single", ["1.1", "1.2"])
    assert read_labels("label", ["a/b", "c"], label_separator="/") == ("multi", ["a|b", "c"])
    assert read_labels("a,b,age", ["1,1,5", "0,1,5"], label_column=["a", "b"]) == ("multi", ["a|b", "b"])


def test_classes_exclude_and_rename_apply_to_each_of_several_labels(read_labels):
    cells = ["1,0,0,0", "1,1,0,0", "0,1,1,0"]
    assert read_labels("a,b,c,d", cells, exclude=["a", "d"], rename={"c": "b"})[1] == ["", "b", "b"]
    assert read_labels("a,b,c,d", cells, classes=["a", "c"])[1] == ["a", "a", "c"]


@pytest.mark.parametrize(
    ("header", "cells", "task", "message"),
    [
        ("mass", ["1.5", "2", "3", "4", "heavy"], "auto", r"line 6: 'mass' is 'heavy'"),
        ("mass", ["1.5", "2", "3", "?", "?", "?"], "auto", r"line 5: 'mass' is '\?'"),
        ("mass", ["1", "nan"], "number", r"line 3: 'mass' is 'nan'"),
        ("mass", ["1", "1e999"], "number", r"line 3: 'mass' is '1e999'"),
        ("mass", ["1 kg", "2 kg", "3 g"], "number", r"line 4: 'mass' is '3 g'"),
        ("mass", ['"1,234"', "900"], "number", r"line 2: the comma"),
        ("label", ['"1,2"', "1", "2"], "auto", "a number or two labels"),
        ("a,b", ["1,0", "0,1", "1,"], "auto", r"line 4: 'b' is empty"),
        ("a,b", ["1,0", "0,1", "1,1", "0,0", "1,-1"], "auto", r"line 6: 'b' is '-1'"),
        ("a,b", ["1,0", "1,1"], "single", r"line 3 has the labels a, b"),
        ("a,b,c", ["1,0,0", "1,1,0"], "auto", r"No image has the label 'c'"),
        ("kind", ["a b", "a c", "b c", "a b c"], "auto", "task=single or task=multi"),
    ],
)
def test_labels_that_do_not_fit_are_rejected(header, cells, task, message, read_labels):
    with pytest.raises(UserError, match=message):
        read_labels(header, cells, task)


def test_several_rows_for_an_image_are_several_labels_only_if_requested(tmp_path):
    for n in range(4):
        write_file(tmp_path, f"{n}.jpg")
    write_file(tmp_path, "t.csv", "image,label\n" + "".join(f"{n}.jpg,{c}\n" for n in range(4) for c in "ab"))
    with pytest.raises(UserError, match="several rows with different labels"):
        discover_manifest(tmp_path)
    assert [sample.label for sample in discover_manifest(tmp_path, "multi").samples] == ["a|b"] * 4
