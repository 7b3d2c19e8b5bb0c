"""Unfamiliar images, sorting, and a new model against the old one, on arrays and plain files."""

import numpy as np
import pytest
from scipy import stats

from pipeline.analysis.paired_comparison import compare_paired_answers
from pipeline.inference.ood import fit_ood_statistics, predict_familiar
from pipeline.services.sorting import ImageSorter
from pipeline.tasks import create_task


def cloud(seed, count, world=0, classes=3, width=200):
    """Features around the centres of some classes, which vary along a few directions."""
    fixed, random = np.random.default_rng([1, world]), np.random.default_rng([2, seed])
    centres, directions = fixed.normal(size=(classes, width)), fixed.normal(0, 0.3, (8, width))
    labels = np.arange(count) % classes
    noise = random.normal(size=(count, 8)) @ directions + random.normal(0, 0.3, (count, width))
    return (centres[labels] + noise).astype(np.float32), labels.astype(str).tolist()


@pytest.mark.parametrize(("train", "held_out"), [(33, 6), (30, 0), (400, 150)])
def test_few_own_images_are_unfamiliar_and_all_others_are(train, held_out):
    flagged = []
    for seed in range(1, 9):
        record = fit_ood_statistics(*cloud(seed, train), cloud(100 + seed, held_out)[0])
        flagged.append(1 - np.mean(predict_familiar(record, cloud(0, 300)[0])))
        assert not any(predict_familiar(record, cloud(0, 50, world=seed)[0]))
    assert 0.003 < np.mean(flagged) < 0.06


def test_the_record_is_bounded_and_absent_for_a_handful():
    record = fit_ood_statistics(*cloud(1, 6000, classes=500), cloud(2, 500, classes=500)[0])
    assert sum(array.nbytes for array in record.values()) < 4 * 66 * (200 + 500 + 64)
    features, strata = cloud(1, 9)
    assert predict_familiar(fit_ood_statistics(features, strata, features[:0]), features[:2]) == [None, None]


def test_identical_features_give_a_finite_record():
    record = fit_ood_statistics(np.ones((12, 4), np.float32), ["a"] * 12, np.ones((2, 4), np.float32))
    assert predict_familiar(record, np.array([[1, 1, 1, 1], [1, 0, 0, 0]], np.float32)) == [True, False]


def test_the_comparison_agrees_with_scipy():
    task = create_task("single", ["a", "b"])
    found = compare_paired_answers(task, ["a"] * 20, ["a"] * 11 + ["gone"] * 9, ["b"] + ["a"] * 19)
    assert (found["old"], found["new"], found["better"], found["worse"]) == (0.55, 0.95, 9, 1)
    assert found["p_value"] == pytest.approx(stats.binomtest(9, 10).pvalue) and "clearly better" in found["text"]
    assert compare_paired_answers(task, ["a"] * 9, ["b"] * 4 + ["a"] * 5, ["a"] * 9)["could_be_chance"]
    assert compare_paired_answers(task, ["a"], ["a"], ["a"])["p_value"] == 1
    old, new = np.random.default_rng(0).normal(0, [[1], [3]], (2, 30))
    found = compare_paired_answers(create_task("number", ["0", "1"]), ["0"] * 30, old.astype(str), new.astype(str))
    assert found["p_value"] == pytest.approx(stats.ttest_rel(abs(old), abs(new)).pvalue)
    assert "clearly worse" in found["text"]


@pytest.mark.parametrize("link", [False, True])
def test_sorting_never_overwrites_and_can_be_repeated(tmp_path, link):
    images = [tmp_path / name / "x.png" for name in "abc"]
    for image, content in zip(images, (b"one", b"two", b"one")):
        image.parent.mkdir()
        image.write_bytes(content)
    (tmp_path / "out/cat").mkdir(parents=True)
    (tmp_path / "out/cat/x.png").write_bytes(b"mine")
    for _ in range(2):
        sorter = ImageSorter(tmp_path / "out", ["cat"], link)
        for image in images:
            sorter.add_image(image, ["cat"], True)
    found = {path.name: path.read_bytes() for path in (tmp_path / "out/cat").iterdir()}
    assert found == {"x.png": b"mine", "x (2).png": b"one", "x (3).png": b"two", "x (4).png": b"one"}
    assert (tmp_path / "out/cat/x (2).png").is_symlink() == link and all(image.exists() for image in images)


def test_class_names_are_not_paths(tmp_path):
    (image := tmp_path / "x.png").write_bytes(b"x")
    names = ["../up", "a/b", "a:b", "..", "Unsure", "cat", "CAT", "nul", "é" * 300]
    sorter = ImageSorter(tmp_path / "out", names, False)
    sorter.add_image(image, names, None)
    sorter.add_image(image, [], True)
    sorter.add_image(image, ["cat"], False)
    expected = {
        "_._up",
        "a_b",
        "a_b (2)",
        "__",
        "Unsure (2)",
        "cat",
        "CAT (2)",
        "_nul",
        "é" * 100,
        "unsure",
        "unfamiliar",
    }
    assert set(tmp_path.rglob("x.png")) == {image} | {tmp_path / "out" / name / "x.png" for name in expected}
