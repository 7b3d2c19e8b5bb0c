import random
import shutil
import signal
import subprocess
import time

import keras
import pytest
import tiny

from pipeline import UserError
from pipeline.common.interrupts import Interrupted


class StopAfter(keras.callbacks.Callback):
    def __init__(self, steps):
        super().__init__()
        self.remaining_steps = steps

    def on_train_batch_end(self, batch, logs=None):
        self.remaining_steps -= 1
        if not self.remaining_steps:
            signal.raise_signal(signal.SIGTERM)


def interrupt(steps, *arguments, **options):
    with pytest.raises(Interrupted):
        tiny.train_run(*arguments, callbacks=[StopAfter(steps)], **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"augment.views": 2, "stage1.epochs": 9, "stage1.patience": 1, "stage1.min_delta": 5},
        {
            "augment.views": "fresh",
            "model.backbone": "small_resnet",
            "stage2.optimizer": "adamw",
            "stage2.learning_rate": "auto",
        },
    ],
)
def test_resumed_run_equals_an_uninterrupted_one(changes, data_directory, tmp_path, monkeypatch):
    tiny.train_run(data_directory, tmp_path / "whole", changes)
    run = tmp_path / "0"
    for index, steps in enumerate((5, 3, 2, 7), 1):  # in an epoch, at a stage's end, and in later stages
        interrupt(steps, data_directory, run, changes)
        run = run.rename(tmp_path / str(index))
        monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / f"cache{index}"))
    tiny.train_run(None, run, base={})
    tiny.assert_same_run(tmp_path / "whole", run)


def test_resume_from_a_copy_in_a_new_directory_and_over_a_finished_run(
    data_directory, finished_run, run_directory, tmp_path
):
    interrupt(3, data_directory, tmp_path / "broken")
    copy = shutil.copy(tmp_path / "broken/last.hdf5", tmp_path / "copy.hdf5")
    tiny.train_run(None, tmp_path / "new", resume=copy, base={})
    tiny.assert_same_run(finished_run, tmp_path / "new")
    tiny.train_run(None, run_directory, resume=copy, base={})
    tiny.assert_same_run(finished_run, run_directory)
    tiny.assert_same_run(finished_run, run_directory / "set_aside/1")


def test_killed_processes_end_with_the_same_bits(data_directory, tmp_path):
    changes = {"speed.save_seconds": 0, "stage1.epochs": 8, "stage2.epochs": 8, "stage3.epochs": 8}
    tiny.train_run(data_directory, tmp_path / "whole", changes)
    run, rng, statuses = tmp_path / "killed", random.Random(0), []
    for index in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        command = [*tiny.COMMAND, "train", data_directory, "--run", run, *tiny.format_set_options(changes)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if "val_loss" in line)
            time.sleep(rng.uniform(0, 0.05))
            while not list(run.glob("*.hdf5.partial")) and process.poll() is None:  # in the middle of a save
                pass
            process.send_signal(index)
            assert ("Repeat the command" in process.stderr.read()) == (index == signal.SIGINT)
        statuses.append(process.returncode)
    assert statuses == [-9, 130, -9]
    tiny.train_run(data_directory, run, changes)
    tiny.assert_same_run(tmp_path / "whole", run)
    assert not list(run.glob("*.partial"))


def test_repeating_a_finished_command_trains_nothing(data_directory, run_directory):
    before = tiny.read_file_contents(run_directory)
    tiny.train_run(data_directory, run_directory)
    assert tiny.read_file_contents(run_directory) == before


def test_worse_stage_never_replaces_the_best(data_directory, tmp_path):
    run = tiny.train_run(data_directory, tmp_path / "run", stage=(1, 2)).run
    before = (run / "best.hdf5").read_bytes()
    tiny.train_run(data_directory, run, {"stage3.weight_decay": 100})
    assert float(tiny.read_log(run)[-1]["val_loss"]) > float(tiny.read_log(run)[3]["val_loss"])
    assert (run / "best.hdf5").read_bytes() == before


def test_more_epochs_extend_the_last_stage(finished_run, run_directory):
    tiny.train_run(None, run_directory, {"stage3.epochs": 3}, base={})
    assert tiny.read_log(run_directory)[:-1] == tiny.read_log(finished_run)
    assert tiny.read_log(run_directory)[-1]["epoch"] == "3"


def test_changed_setting_is_refused_and_redo_or_from_does_it(data_directory, finished_run, run_directory, tmp_path):
    change, before = {"stage2.learning_rate": 0.005}, tiny.read_file_contents(run_directory)
    with pytest.raises(UserError, match=r"stage2.learning_rate was 0.02(.|\n)*redo=2"):
        tiny.train_run(data_directory, run_directory, change)
    assert tiny.read_file_contents(run_directory) == before
    tiny.train_run(data_directory, tmp_path / "direct", change)
    tiny.train_run(None, tmp_path / "branch", change, from_run=run_directory, base={})
    interrupt(2, None, run_directory, change, redo=2, base={})
    for _ in range(2):
        tiny.train_run(None, run_directory, change, redo=2, base={})
    for other_run in (run_directory, tmp_path / "branch"):
        tiny.assert_same_run(tmp_path / "direct", other_run)
        assert (
            tiny.read_csv_rows(other_run / "log.csv")[:2] == tiny.read_csv_rows(finished_run / "log.csv")[:2]
        )  # even the seconds
    assert [path.name for path in (run_directory / "set_aside").iterdir()] == ["1"]
    tiny.assert_same_run(finished_run, run_directory / "set_aside/1")


def test_starting_again_keeps_identical_files_in_the_two_splits_that_the_data_gave(tmp_path):
    tiny.write_classes(tmp_path / "data/train")
    tiny.write_classes(tmp_path / "data/test", numbers=range(12, 16))
    first = tiny.train_run(tmp_path / "data", tmp_path / "first", stage=1).run
    second = tiny.train_run(None, tmp_path / "second", {"stage1.momentum": 0.5}, from_run=first, stage=1, base={}).run
    assert tiny.read_csv_rows(second / "split.csv") == tiny.read_csv_rows(first / "split.csv")


def test_retraining_keeps_old_splits_and_old_outputs(data_directory, finished_run, tmp_path):
    larger_data = tiny.write_classes(
        shutil.copytree(data_directory, tmp_path / "more"), ("ant", "bee", "cat", "bat"), range(14, 24)
    )
    for file in larger_data.glob("*/*"):
        file.rename(file.with_name(f"renamed{file.name}"))
    run = tiny.train_run(larger_data, tmp_path / "run", from_run=finished_run, stage=1, base={}).run
    new_splits = {(row["path"].replace("renamed", ""), row["split"]) for row in tiny.read_csv_rows(run / "split.csv")}
    assert new_splits > {(row["path"], row["split"]) for row in tiny.read_csv_rows(finished_run / "split.csv")}
    old, new = (tiny.read_weights(file)["head_logits"][0] for file in (finished_run / "best.hdf5", run / "stage0.hdf5"))
    assert (new[:, [0, 2, 3]] == old).all()
