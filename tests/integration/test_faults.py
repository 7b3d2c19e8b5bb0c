import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import tiny

from pipeline import UserError
from pipeline.runs.directory import RunDirectory


@contextmanager
def limit_file_size(size):
    """Writes past this size fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_full_disk_loses_nothing_and_a_full_cache_only_slows(
    data_directory, finished_run, tmp_path, monkeypatch, capsys
):
    run = tiny.train_run(data_directory, tmp_path / "run", stage=1).run
    before = tiny.read_file_contents(run)
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "cache"))
    with pytest.raises(UserError, match=r"Could not write .*last.hdf5"), limit_file_size(20_000):
        tiny.train_run(data_directory, run)
    assert "Going on without it" in capsys.readouterr().err
    assert tiny.read_file_contents(run) == before
    tiny.train_run(data_directory, run)
    tiny.assert_same_run(finished_run, run)


def test_cache_that_cannot_be_written_changes_no_result(data_directory, finished_run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "file/cache"))
    tiny.assert_same_run(finished_run, tiny.train_run(data_directory, tmp_path / "run", evaluate=True).run)


def test_damaged_cache_files_change_no_result(data_directory, finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "cache"))
    tiny.train_run(data_directory, tmp_path / "first", stage=1)
    files = tiny.read_file_contents(tmp_path / "cache")
    assert len(files) > 2
    for file, content in files.items():
        file.write_bytes(content[:30] + b"damage" + content[36 : len(content) * 2 // 3])
    tiny.assert_same_run(finished_run, tiny.train_run(data_directory, tmp_path / "run").run)


def test_truncated_commit_is_named_and_a_truncated_best_is_repaired(data_directory, finished_run, run_directory):
    (run_directory / "best.hdf5").write_bytes(b"\x89HDF")
    (run_directory / "log.csv").write_text("stage,ep")
    tiny.train_run(data_directory, run_directory)
    tiny.assert_same_run(finished_run, run_directory)
    (run_directory / "last.hdf5").write_bytes((run_directory / "last.hdf5").read_bytes()[:50_000])
    before = tiny.read_file_contents(run_directory)
    with pytest.raises(UserError, match=r"truncated(.|\n)*resume"):
        tiny.train_run(data_directory, run_directory)
    assert tiny.read_file_contents(run_directory) == before


def test_second_process_on_one_run_is_refused(run_directory):
    with RunDirectory(run_directory).lock():
        process = tiny.run_stagefit("train", "--run", run_directory)
    assert (process.returncode, "Another stagefit process" in process.stderr) == (2, True)


def test_two_processes_share_one_cache(data_directory, finished_run, tmp_path):
    def train(name):
        return tiny.run_stagefit(
            "train",
            data_directory,
            "--run",
            tmp_path / name,
            *tiny.format_set_options(),
            env={"STAGEFIT_CACHE": str(tmp_path / "cache")},
        )

    with ThreadPoolExecutor() as pool:
        assert [process.returncode for process in pool.map(train, "ab")] == [0, 0]
    for name in "ab":
        tiny.assert_same_run(finished_run, tmp_path / name)


def test_changed_or_removed_images_stop_a_run_and_added_ones_stay_out(data_directory, finished_run, tmp_path):
    data_copy = shutil.copytree(data_directory, tmp_path / "data")
    run, file = tiny.train_run(data_copy, tmp_path / "run", stage=1).run, data_copy / "ant/0_3.png"
    original = file.read_bytes()
    for change in (lambda: tiny.generate_image(0, 77).save(file), file.unlink):
        change()
        with pytest.raises(UserError, match=r"ant/0_3.png(.|\n)*--from"):
            tiny.train_run(data_copy, run)
    file.write_bytes(original)
    tiny.write_classes(data_copy, numbers=[50, 51])
    tiny.assert_same_run(finished_run, tiny.train_run(data_copy, run).run)
    assert tiny.read_csv_rows(run / "split.csv") == tiny.read_csv_rows(finished_run / "split.csv")


def test_diverging_loss_keeps_earlier_results_and_can_be_fixed(data_directory, finished_run, tmp_path):
    with pytest.raises(UserError, match=r"diverged(.|\n)*stage2.learning_rate="):
        tiny.train_run(data_directory, tmp_path / "run", {"stage2.learning_rate": 1e30})
    assert tiny.are_weights_equal(
        tiny.read_weights(tmp_path / "run/best.hdf5"), tiny.read_weights(finished_run / "stage1.hdf5")
    )
    tiny.assert_same_run(finished_run, tiny.train_run(data_directory, tmp_path / "run").run)


def test_other_peoples_directories_are_left_alone(data_directory, tmp_path):
    (tmp_path / "log.csv").write_text("mine")
    for run, message in ((tmp_path, "not a run directory"), (data_directory / "run", "inside the data")):
        with pytest.raises(UserError, match=message):
            tiny.train_run(data_directory, run)
    assert tiny.read_file_contents(tmp_path) == {tmp_path / "log.csv": b"mine"}
