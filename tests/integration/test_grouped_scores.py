"""A run whose own splits divide some of its groups: its metrics, `evaluate` and `compare`."""

import pytest
import tiny

import pipeline
from pipeline import UserError
from pipeline.reporting.run_comparison import format_comparison
from pipeline.reporting.text import format_scores, format_training_result
from pipeline.services.compare import compare_runs

SETTINGS = {
    "stage1.optimizer": "lbfgs",
    "stage1.epochs": 1,
    "stage2.epochs": 0,
    "stage3.epochs": 0,
    "model.hidden_units": 0,
    "data.group_column": "part",
}


def write_table(path, indices, columns=("path", "label", "part", "split")):
    """Each class has groups of 3 images. Groups 0 and 1 have one test image, and groups from 10 are all test."""
    lines = [",".join(columns)]
    for class_index, label in enumerate(("ant", "bee")):
        for index in indices:
            split = "test" if index in (0, 3) or index >= 30 else "train"
            row = {"path": f"{label}/{class_index}_{index}.png", "label": label, "part": f"{label}{index // 3}"}
            lines.append(",".join((row | {"split": split})[column] for column in columns))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grouped")
    tiny.write_classes(directory / "data", ("ant", "bee"), range(36))
    return tiny.train_run(
        write_table(directory / "data/labels.csv", range(36)), directory / "run", SETTINGS, evaluate=True
    )


def test_metrics_separate_unseen_groups(result):
    metrics = result.metrics
    assert metrics["groups"] == {"count": 24, "source": "declared"}
    assert (metrics["test"]["images"], metrics["test"]["groups"], metrics["test"]["shared_group_images"]) == (16, 8, 4)
    assert (metrics["test_unseen_groups"]["images"], metrics["test_unseen_groups"]["groups"]) == (12, 4)
    assert metrics["cross_validation"]["groups"] == 20
    assert metrics["headline"]["source"] != "test"
    kinds = [verdict["kind"] for verdict in metrics["verdicts"]]
    assert "splits_share_groups" in kinds
    assert "all_well" not in kinds


def test_evaluate_counts_groups_with_and_without_the_column(result, tmp_path):
    scores = pipeline.evaluate(result.run)
    assert list(scores["interval"]) == result.metrics["test"]["interval"]
    assert "Unseen groups: accuracy" in format_scores(scores)
    tiny.write_classes(tmp_path, ("ant", "bee"), range(60, 69))
    grouped = pipeline.evaluate(result.run, write_table(tmp_path / "labels.csv", range(60, 69)))
    assert (grouped["images"], grouped["groups"], grouped["shared_group_images"]) == (18, 6, 0)
    ungrouped = pipeline.evaluate(result.run, write_table(tmp_path / "labels.csv", range(60, 69), ("path", "label")))
    assert ungrouped["groups"] == 18


def test_compare_leads_with_the_headline_and_keeps_the_report(result, tmp_path):
    headline_text = f"{result.metrics['headline']['value']:.1%}"
    assert f"accuracy {headline_text}" in format_training_result(result).splitlines()[0]
    for _ in range(2):
        comparison = compare_runs([result.run], None, tmp_path / "page.html")
    assert format_comparison(comparison).splitlines()[1].split()[1] == headline_text
    with pytest.raises(UserError, match="test figures"):
        compare_runs([result.run], "headline", tmp_path / "page.html")
    report = result.report.read_bytes()
    (tmp_path / "copy.html").write_bytes(report)
    for path in (result.report, tmp_path / "copy.html"):
        with pytest.raises(UserError, match="Give another"):
            compare_runs([result.run], None, path)
        assert path.read_bytes() == report
