"""Rounds of corrections, moved projects and callbacks: nothing that the user gave is silently dropped."""

import math
import shutil

import keras
import pytest
import tiny

from lrs.clr_callback import CyclicLR
from pipeline import UserError
from pipeline.config.loading import build_config
from pipeline.data.manifest import Sample
from pipeline.data.sampler import Sampler
from pipeline.runs.directory import RunDirectory
from pipeline.runs.request import create_request
from pipeline.services.sanity import run_sanity_check

ONE_STAGE = {"stage1.epochs": 1, "stage2.epochs": 0, "stage3.epochs": 0}
SOLVED = ONE_STAGE | {"stage1.optimizer": "lbfgs", "model.hidden_units": 0, "augment.views": 1}


def read_run(run):
    return RunDirectory(run).read_checkpoint(with_weights=False)


def get_label(run, path):
    return next(sample.label for sample in read_run(run).samples if sample.path == path)


def apply_table(parent, run, table, *rows):
    table.write_text("\n".join(["path,label", *rows]))
    return tiny.train_run(None, run, {"data.corrections": table}, from_run=parent, base={}).run


@pytest.fixture
def first_run(tmp_path):
    return tiny.train_run(tiny.write_classes(tmp_path / "project/data"), tmp_path / "project/a", SOLVED).run


@pytest.mark.parametrize("names", ["xyz", "xxx", "xyx"])
def test_a_table_that_equals_an_earlier_one_is_applied_once(names, first_run, tmp_path):
    run = first_run
    for index, (name, label) in enumerate(zip(names, ["bee", "cat", "bee"])):
        arguments = (run, tmp_path / f"round{index}", tmp_path / f"{name}.csv", f"ant/0_1.png,{label}")
        run = apply_table(*arguments)
        assert get_label(run, "ant/0_1.png") == label
    commit = read_run(run).state.commit
    assert read_run(apply_table(*arguments)).state.commit == commit
    assert len(list(run.glob("corrections/*.csv"))) == 3


def test_a_finished_run_reads_an_overwritten_table_only_if_the_command_names_it(first_run, tmp_path):
    table = tmp_path / "table.csv"
    run = apply_table(first_run, tmp_path / "b", table, "ant/0_1.png,bee")
    table.write_text("path,label\nant/0_2.png,bee\n")
    tiny.train_run(None, run, {"notes": "changed"}, base={})
    assert (get_label(run, "ant/0_1.png"), get_label(run, "ant/0_2.png")) == ("bee", "ant")
    with pytest.raises(UserError, match=r"(?s)relabelled.*--from.*data\.corrections"):
        tiny.train_run(None, run, {"data.corrections": table}, base={})


def test_excluded_images_keep_their_split_in_later_rounds(first_run, tmp_path):
    path = next(sample.path for sample in read_run(first_run).samples if sample.split == "test")
    run = apply_table(first_run, tmp_path / "b", tmp_path / "x.csv", f"{path},(exclude)")
    run = apply_table(run, tmp_path / "c", tmp_path / "y.csv", "bee/1_1.png,cat")
    assert {row["path"]: row["split"] for row in read_run(run).audit_report["corrected"]}[path] == "test"


@pytest.mark.parametrize("is_format_2", [False, True])
def test_added_images_move_with_the_project_and_their_loss_is_an_error(is_format_2, first_run, tmp_path):
    project = first_run.parent
    for index in range(12):
        tiny.generate_image(5, index).save(project / f"new{index}.png")
    rows = [f"{path},fly" for path in project.glob("*.png")]
    apply_table(first_run, project / "b", project / "table.csv", *rows)
    if is_format_2:
        (project / "b/corrections/data_roots.json").unlink()
        RunDirectory(project / "b").update_marker(relative_data=None)
    moved = project.rename(tmp_path / "moved")
    data = moved / "data" if is_format_2 else None
    assert tiny.train_run(data, moved / "b", base={}, evaluate=True).metrics["test"]["per_class"][-1]["images"] > 0
    run = tiny.train_run(moved / "data", moved / "c", {"seed": 3}, from_run=moved / "b", base={}).run
    assert len(read_run(run).samples) == 42 + 12
    for path in moved.glob("*.png"):
        path.unlink()
    with pytest.raises(UserError, match="12 of 54 labelled images"):
        tiny.train_run(moved / "data", moved / "d", from_run=run, base={})


def test_a_moved_run_keeps_the_labels_that_were_given_in_memory(data_directory, tmp_path):
    rows = [(str(path), path.parent.name) for path in sorted(data_directory.glob("*/*.png"))]
    run = tiny.train_run(rows, tmp_path / "a", SOLVED).run
    moved = shutil.move(run, tmp_path / "b")
    assert len(read_run(tiny.train_run(None, moved, base={}, redo=1).run).samples) == len(rows)


def test_the_sanity_check_uses_the_data_and_stored_corrections_of_the_run(first_run, tmp_path):
    run = apply_table(first_run, tmp_path / "b", tmp_path / "table.csv", "ant/0_1.png,fly")
    (tmp_path / "table.csv").unlink()
    result = run_sanity_check(create_request(None, run, None, {}, None))
    assert result.expected_loss == pytest.approx(math.log(4))


class HalveRate(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2


@pytest.mark.parametrize("callback", [CyclicLR(), keras.callbacks.ReduceLROnPlateau(), HalveRate()])
def test_callbacks_that_set_the_learning_rate_are_refused(callback, data_directory, tmp_path):
    with pytest.raises(UserError, match="the learning rate, but each stage sets it"):
        tiny.train_run(data_directory, tmp_path / "run", ONE_STAGE, callbacks=[callback])


@pytest.mark.parametrize(("device_count", "expected"), [(1, 32), (3, 30), (6, 30), (8, 32)])
def test_the_batch_size_is_rounded_down_to_a_multiple_of_the_devices(device_count, expected):
    samples = [Sample(f"{index}.png", "ant", "train") for index in range(100)]
    sampler = Sampler(build_config({"batch_size": 32}), tiny.TASK, samples, replica_count=device_count)
    assert {len(batch) for batch in sampler.get_batches(1, 0)} == {expected}


def test_a_round_keeps_the_learning_curve_until_a_twentieth_of_the_labels_have_changed(first_run, tmp_path):
    paths = [sample.path for sample in read_run(first_run).samples if (sample.split, sample.label) == ("train", "ant")]
    second_run = apply_table(first_run, tmp_path / "b", tmp_path / "b.csv", f"{paths[0]},bee")
    third_run = apply_table(second_run, tmp_path / "c", tmp_path / "c.csv", f"{paths[1]},bee")
    first, second, third = (read_run(run).state.diagnosis for run in (first_run, second_run, third_run))
    assert second.learning_curve == first.learning_curve != third.learning_curve
    assert second.cross_validation["value"] < first.cross_validation["value"]
