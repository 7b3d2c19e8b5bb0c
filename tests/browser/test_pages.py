import json
from dataclasses import replace

import chromium
import numpy as np
import pytest
import tiny
from test_review import RIDGE_SETTINGS

from pipeline import UserError
from pipeline.reporting.formatting import describe_calibration
from pipeline.reporting.report import write_report
from pipeline.reporting.run_comparison import format_comparison
from pipeline.reporting.text import format_scores, format_training_result
from pipeline.runs.directory import RunDirectory
from pipeline.runs.request import create_request
from pipeline.services.compare import RunAccuracy, assess_significance, compare_runs
from pipeline.services.sweep import expand_grid, run_sweep
from pipeline.tasks import Calibration, create_task, metrics
from pipeline.tasks.scoring import score_outputs


@pytest.fixture(scope="module")
def page():
    with chromium.open_page() as page:
        yield page


def compute_scores(task, labels, outputs):
    return score_outputs(task, np.array(outputs, np.float32), task.encode_targets(labels), Calibration(), {})


def test_binary_ridge_report_escapes_full_names_and_omits_inapplicable_sections(page, tmp_path):
    names = {"a": "<b>x</b> and a long name, " * 3 + "end", "b": "=$\\frac{$ 猫"}
    data = tiny.write_classes(tmp_path / "data", "ab", range(20))
    tiny.write_classes(data, "a", range(20, 80))
    changes = RIDGE_SETTINGS | {"data.rename": names, "notes": "<script>alert(1)</script>"}
    result = tiny.train_run(data, tmp_path / "run", changes, evaluate=True)
    page.goto(result.report.as_uri())

    def read_column(index):
        return page.locator(f"#classes td:nth-child({index})").all_inner_texts()

    assert sorted(read_column(1)) == sorted(names.values())
    assert (page.get_by_text("x", exact=True).count(), page.locator("script").count()) == (0, 1)
    page.locator("#classes").get_by_role("button", name="Images").click()
    assert read_column(2) == ["3", "12"]  # which text would sort the other way
    page.locator("#classes").get_by_role("button", name="Images").click()
    assert read_column(2) == ["12", "3"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert chromium.fits_viewport(page)

    words = page.locator("body").inner_text()
    verdict = result.metrics["verdicts"][0]["text"]
    assert verdict in page.locator(".verdicts li").first.inner_text()
    assert verdict in format_training_result(result)
    assert f"Misses against false alarms: {names['b']}" in words
    assert "These are 12 of 15 test images; predictions.csv has all." in words
    assert str(data) in words
    assert [
        phrase for phrase in ("Most confused pairs", "dropout", "epoch, counted", "code>", "`") if phrase in words
    ] == []
    assert not (result.run / "plots/loss.png").exists()


def test_three_stages_are_plotted_in_the_page_and_as_files_and_follow_a_dark_theme(finished_run, page):
    page.goto((finished_run / "report.html").as_uri())
    losses = [float(row["val_loss"]) for row in tiny.read_csv_rows(finished_run / "log.csv")]
    dots = page.locator(".chart", has_text="Loss").first.locator(".color1 circle")
    y_positions = dots.evaluate_all("dots => dots.map(dot => dot.getBoundingClientRect().y)")
    assert np.corrcoef(losses, y_positions)[0, 1] < -0.999
    assert {"accuracy", "loss", "learning_rate", "confusion", "reliability", "classes", "kernels"} <= {
        file.stem for file in finished_run.glob("plots/*.png")
    }
    assert chromium.fits_viewport(page)
    background_query = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background_query)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background_query) != light


def test_5000_classes_give_a_small_page_that_says_what_it_leaves_out(run_directory, page):
    task = create_task("single", [f"class {number:04}" for number in range(5000)])
    outputs = np.zeros((100, 5000))
    outputs[np.arange(100), 4900 + np.arange(100)] = 1
    stored_metrics = json.loads((run_directory / "metrics.json").read_bytes())
    directory = RunDirectory(run_directory)
    checkpoint = directory.read_trained_checkpoint()
    checkpoint = replace(checkpoint, state=checkpoint.state.model_copy(update={"task": task, "log": []}))
    write_report(directory, checkpoint, stored_metrics | {"test": compute_scores(task, task.classes[:100], outputs)})
    assert (run_directory / "report.html").stat().st_size < 1e6
    page.goto((run_directory / "report.html").as_uri())
    assert (page.locator("#matrix td").count(), page.locator("#matrix td:not(:empty)").count()) == (40 * 40, 20)
    words = page.locator("body").inner_text()
    for truncation in ("500 of 5,000 classes", "40 of 5,000 classes", "10 of 100 pairs"):
        assert f"These are {truncation}" in words
    page.locator(".matrix").evaluate("box => box.scrollLeft = 300")
    assert page.locator("#matrix tbody th").first.bounding_box()["x"] >= 0


@pytest.mark.parametrize(
    ("confidence", "correct_count", "images", "answer"),
    [
        (0.9, 900, 1000, "Yes. On average it was 90% sure, and it was right 90%"),
        (0.8, 45, 60, "Yes, as far as 60 test images"),
        (0.95, 700, 1000, "No, it is too sure"),
        (0.6, 900, 1000, "It is too modest"),
        (0.99, 20, 20, "It takes more than 20 test images"),
    ],
)
def test_calibration_is_described(confidence, correct_count, images, answer):
    reliability = metrics.compute_reliability(np.full(images, confidence), np.arange(images) < correct_count)
    assert describe_calibration({"images": images, "calibration": {"after": reliability}}).startswith(answer)


def test_compare_reports_statistical_significance():
    def describe_significance(*correct_count):
        best, *others = (RunAccuracy(name, count / 408, 408, 408, 408) for name, count in zip("abc", correct_count))
        return " ".join(sentence for _, sentence in assess_significance(best, others))

    assert describe_significance(390, 388, 300) == (
        "The difference is too small to decide: its accuracy differs from that of b by 2 of 408 images."
    )
    assert "too large to be chance" in describe_significance(390, 360)
    assert describe_significance(360, 390) == "By val_accuracy, b would be clearly ahead of it."


@pytest.mark.parametrize(
    ("name", "labels", "outputs", "lines"),
    [
        ("single", "aab", [[1, 0], [0, 1], [0, 1]], ["a 2 50.0% 100.0% 66.7% b (1)", "Accuracy 66.7%"]),
        (
            "multi",
            ["a|b", "", "b"],
            [[1, 1], [0, 0], [0, 1]],
            ["b 2 100.0%", "every label is right for 100.0%"],
        ),
        (
            "number",
            ["10", "20", "30"],
            [[11], [20], [28]],
            ["Mean absolute error 1 (", "Without a model it would be 6.67"],
        ),
    ],
)
def test_the_terminal_shows_each_task_s_scores(name, labels, outputs, lines):
    scores = compute_scores(create_task(name, list(labels), "size"), list(labels), outputs)
    output = " ".join(format_scores(scores | {"split": "test"}).split())
    assert [line for line in lines if line not in output] == []


def test_a_sweep_shares_early_stages_survives_divergence_and_tests_only_the_winner(
    data_directory, finished_run, page, tmp_path
):
    request = create_request(data_directory, tmp_path / "grid", None, tiny.TINY_SETTINGS, None)
    vary = ["stage2.learning_rate=1e-6,1e30,0.02"]
    runs, winner = run_sweep(request, vary)
    assert [run.name for run in runs] == ["stage2.learning_rate=1e-6", "stage2.learning_rate=0.02"]
    tiny.assert_same_run(finished_run, winner.run)
    assert (
        tiny.read_csv_rows(runs[0] / "log.csv")[:2] == tiny.read_csv_rows(runs[1] / "log.csv")[:2]
    )  # even the seconds
    assert [file.parent for file in request.run_directory.glob("*/metrics.json")] == [winner.run]
    before = [(run / "last.hdf5").read_bytes() for run in runs]
    assert run_sweep(request, vary)[0] == runs
    assert [(run / "last.hdf5").read_bytes() for run in runs] == before
    header, first, *rest = format_comparison(compare_runs(runs, None, tmp_path / "page.html")).splitlines()
    assert header.split() == [
        "run",
        "headline",
        "val_accuracy",
        "val_loss",
        "best_stage",
        "epochs",
        "seconds",
        "model_mb",
        "stage2.learning_rate",
    ]
    assert first.startswith(winner.run.name)
    assert f"The best run is {winner.run.name}: it has the lowest validation loss (val_loss)." in rest
    page.goto((tmp_path / "page.html").as_uri())
    page.get_by_role("button", name="stage2.learning_rate").click()
    assert page.locator("td:last-child").all_inner_texts() == ["1e-06", "0.02"]
    assert chromium.fits_viewport(page)
    page.get_by_role("link").click()  # only the winner has a report
    assert page.locator("h1").inner_text() == winner.run.name
    with pytest.raises(UserError, match="change the split"):
        expand_grid(["seed=1,2"])
