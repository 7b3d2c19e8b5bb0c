"""Sequences of commands that could end in a leak, a stale figure or a lost setting."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image

import pipeline
from pipeline import UserError
from pipeline.runs.directory import RunDirectory
from pipeline.runs.plan import Continue, create_plan
from pipeline.runs.request import create_request
from pipeline.runs.state import StageState, rank_runs
from pipeline.services import train as train_service
from pipeline.services.export import export_model
from pipeline.services.lr_find import find_learning_rate
from pipeline.services.report import rewrite_report

ONE_STAGE = {"stage1.epochs": 1, "stage2.epochs": 0, "stage3.epochs": 0}


def get_stems(samples, *splits):
    return {Path(sample.path).stem for sample in samples if sample.split in splits}


def read_samples(run):
    return RunDirectory(run).read_checkpoint(with_weights=False).samples


def plan_run(data, run, overrides=None, **options):
    return create_plan(create_request(data, run, None, overrides or {}, None, **options), RunDirectory(run))


def reencode_images(data, directory, rename=False):
    for index, file in enumerate(sorted(data.glob("*/*.png"))):
        (directory / file.parent.name).mkdir(parents=True, exist_ok=True)
        name = f"{file.stem}.{index}.jpg" if rename else f"{file.stem}.jpg"
        Image.open(file).resize((60, 60), Image.Resampling.LANCZOS).save(
            directory / file.parent.name / name, quality=95
        )
    return directory


@pytest.mark.parametrize("start", ["from_run", "weights"])
def test_images_that_were_resized_and_saved_again_keep_their_splits(start, data_directory, finished_run, tmp_path):
    other_data = reencode_images(data_directory, tmp_path / "other")
    origin = finished_run if start == "from_run" else shutil.copy(finished_run / "best.hdf5", tmp_path)
    samples = plan_run(other_data, tmp_path / "new", {"seed": 7}, **{start: origin}).start.run.samples
    for split in ("train", "val", "test"):
        assert get_stems(samples, split) == get_stems(read_samples(finished_run), split)


@pytest.mark.parametrize("originals", ["at hand", "gone"])
def test_run_of_format_1_knows_its_images_after_they_were_saved_again(originals, tmp_path):
    old = shutil.copytree(tiny.FIXTURES / "format1", tmp_path / "old")
    zipfile.ZipFile(tiny.FIXTURES / "format1_data.zip").extractall(tmp_path / "zip")
    data = next((tmp_path / "zip").rglob("*.png")).parent.parent
    other_data = reencode_images(data, tmp_path / "other", rename=originals == "at hand")
    (old / "run.json").write_text(
        json.dumps({"format": 1, "data": str(data if originals == "at hand" else other_data)})
    )
    test_stems = get_stems(plan_run(other_data, tmp_path / "new", from_run=old).start.run.samples, "test")
    assert {stem.partition(".")[0] for stem in test_stems} == get_stems(read_samples(old), "test")


def test_what_weights_trained_on_is_remembered_through_a_run_that_lacks_it(data_directory, finished_run, tmp_path):
    other_data = tiny.write_classes(tmp_path / "other", numbers=range(30, 44))
    intermediate_run = tiny.train_run(other_data, tmp_path / "b", ONE_STAGE, weights=finished_run / "best.hdf5").run
    shutil.copytree(data_directory, tmp_path / "third/test")
    tiny.write_classes(tmp_path / "third/train", numbers=range(50, 64))
    checkpoint = plan_run(tmp_path / "third", tmp_path / "c", from_run=intermediate_run).start.run
    assert get_stems(checkpoint.samples, "test") == get_stems(read_samples(finished_run), "test")
    assert len(checkpoint.audit_report["left_out"]) == len(get_stems(read_samples(finished_run), "train", "val"))


def test_fresh_weights_follow_files_that_were_moved_to_the_test_directory(tmp_path):
    tiny.write_classes(tmp_path / "data/train")
    tiny.write_classes(tmp_path / "data/test", numbers=range(20, 23))
    run = tiny.train_run(tmp_path / "data", tmp_path / "run", ONE_STAGE).run
    for sample in [sample for sample in read_samples(run) if sample.split == "train"][::5]:
        (tmp_path / "data" / sample.path).rename(tmp_path / "data" / sample.path.replace("train/", "test/"))
    samples = plan_run(None, run, redo=1).start.run.samples
    assert all((sample.split == "test") == sample.path.startswith("test/") for sample in samples)


def test_groups_that_are_named_later_are_kept_together(tmp_path):
    data = tiny.write_classes(tmp_path / "data", numbers=range(24))
    patient = {file.stem: f"{file.parent.name}{int(file.stem[2:]) // 3}" for file in data.glob("*/*")}
    rows = [f"{file.relative_to(data)},{file.parent.name},{patient[file.stem]}" for file in data.glob("*/*")]
    (data / "labels.csv").write_text("\n".join(["image,label,patient", *rows]))
    run = tiny.train_run(data / "labels.csv", tmp_path / "run", ONE_STAGE | {"data.infer_groups": False}).run
    groups = {"data.group_column": "patient"}
    samples = plan_run(None, run, groups, redo=1).start.run.samples
    assert len({(patient[Path(sample.path).stem], sample.split) for sample in samples}) == 24
    with pytest.raises(UserError, match=r"data\.group_column=patient would give"):
        plan_run(data / "labels.csv", tmp_path / "new", tiny.TINY_SETTINGS | groups, weights=run / "best.hdf5")


def test_another_test_fraction_is_honoured_from_fresh_weights_or_refused(data_directory, finished_run, tmp_path):
    branch = plan_run(None, tmp_path / "new", {"data.test_fraction": 0.4}, from_run=finished_run)
    assert (len(get_stems(branch.start.run.samples, "test")), branch.start.run.weights_path) == (17, None)
    assert branch.start.run.state.remaining_stages == [1, 2, 3]
    larger_data = tiny.write_classes(shutil.copytree(data_directory, tmp_path / "more"), numbers=[50])
    with pytest.raises(UserError, match=r"data\.test_fraction=0\.4 would give 18 test images"):
        plan_run(larger_data, tmp_path / "new", {"data.test_fraction": 0.4}, from_run=finished_run)


def test_the_finder_keeps_where_to_start_from(data_directory, finished_run, tmp_path):
    finder_settings = {"finder.steps": 10, "finder.head_steps": 10, "finder.end": 0.01}
    find_learning_rate(
        create_request(
            data_directory,
            tmp_path / "w",
            None,
            tiny.TINY_SETTINGS | finder_settings,
            None,
            weights=finished_run / "best.hdf5",
        )
    )
    assert plan_run(None, tiny.train_run(None, tmp_path / "w", stage=1, base={}).run).start.run.state.stages[0].best
    find_learning_rate(create_request(None, tmp_path / "f", None, finder_settings, None, redo=3, from_run=finished_run))
    assert (
        tiny.read_csv_rows(tiny.train_run(None, tmp_path / "f", base={}).run / "log.csv")[:4]
        == tiny.read_csv_rows(finished_run / "log.csv")[:4]
    )


def test_kill_before_the_first_save_keeps_the_command(data_directory, finished_run, tmp_path, monkeypatch):
    def simulate_kill(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train_service, "prepare_checkpoint", simulate_kill)
        tiny.train_run(
            data_directory, tmp_path / "run", ONE_STAGE | {"notes": "mine"}, weights=finished_run / "best.hdf5"
        )
    state = RunDirectory(tiny.train_run(None, tmp_path / "run", base={}).run).read_checkpoint().state
    assert (list(state.stages), state.config.notes) == ([0, 1], "mine")


def test_refused_command_leaves_no_directory(data_directory, finished_run, tmp_path):
    with pytest.raises(UserError, match="does not fit"):
        tiny.train_run(data_directory, tmp_path / "run", {"model.hidden_units": 9}, weights=finished_run / "best.hdf5")
    assert not (tmp_path / "run").exists()


def edit_config(run, old, new):
    text = (run / "config.yaml").read_text()
    assert old in text
    (run / "config.yaml").write_text(text.replace(old, new, 1))


def test_edit_of_the_settings_outlives_a_report_and_is_taken_by_the_next_train(run_directory):
    edit_config(run_directory, "notes: null", "notes: mine")
    rewrite_report(run_directory)
    assert "notes: mine" in (run_directory / "config.yaml").read_text()
    tiny.train_run(None, run_directory, base={})
    assert (
        RunDirectory(run_directory).read_checkpoint().state.config.notes,
        RunDirectory(run_directory).is_config_edited(),
    ) == ("mine", False)


def test_edit_of_another_line_leaves_a_rate_automatic(data_directory, tmp_path):
    run = tiny.train_run(
        data_directory, tmp_path / "run", ONE_STAGE | {"stage1.learning_rate": "auto", "finder.head_steps": 30}
    ).run
    edit_config(run, "optimizer: sgd", "optimizer: adam")
    stage = plan_run(None, run, redo=1).start.run.state.resolve_config().stage1
    assert (stage.optimizer, stage.learning_rate) == ("adam", "auto")


@pytest.mark.parametrize("name", ["metrics.json", "predictions.csv", "suspects.csv"])
def test_damaged_derived_file_is_written_again(name, finished_run, run_directory):
    (run_directory / name).write_bytes((run_directory / name).read_bytes()[:30])
    rewrite_report(run_directory)
    assert (run_directory / name).read_bytes() == (finished_run / name).read_bytes()


def test_figures_of_an_earlier_commit_are_not_trusted(run_directory):
    stale = {file: file.read_bytes() for file in run_directory.iterdir() if file.suffix in (".json", ".csv")}
    tiny.train_run(None, run_directory, {"stage3.epochs": 3}, base={})
    for file, content in stale.items():
        file.write_bytes(content)
    rewrite_report(run_directory)
    assert (
        json.loads((run_directory / "metrics.json").read_text())["commit"]
        == RunDirectory(run_directory).read_checkpoint().state.commit
    )


def test_redo_is_a_repeat_only_while_the_data_is_the_same(data_directory, tmp_path):
    data_copy = shutil.copytree(data_directory, tmp_path / "data")
    run = tiny.train_run(data_copy, tmp_path / "run", ONE_STAGE, redo=1).run
    assert not plan_run(None, run, redo=1).start.run.state.remaining_stages
    tiny.write_classes(data_copy, numbers=[50])
    plan = plan_run(None, run, redo=1)
    assert (plan.start.run.state.remaining_stages, len(plan.start.run.samples)) == ([1], 45)
    assert get_stems(plan.start.run.samples, "test") >= get_stems(read_samples(run), "test")


def test_branch_can_be_repeated_wherever_the_runs_are_moved(finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "old/a")
    tiny.train_run(None, tmp_path / "old/b", from_run=tmp_path / "old/a", base={})
    new = (tmp_path / "old").rename(tmp_path / "new")
    plans = [plan_run(None, new / "b", from_run=new / "a")]
    plans.append(plan_run(None, new / "b", from_run=(new / "a").rename(tmp_path / "elsewhere")))
    assert all(isinstance(plan, Continue) and not plan.has_new_config for plan in plans)
    with pytest.raises(UserError, match=f"has begun already.* run={new}/b-2"):
        plan_run(None, new / "b", weights=finished_run / "best.hdf5")


def test_rounds_of_corrections_add_up_although_their_file_is_replaced_or_deleted(finished_run, tmp_path):
    table, run = tmp_path / "corrections.csv", finished_run
    for index, row in enumerate(["ant/0_1.png,bee", "bee/1_1.png,cat"]):
        table.write_text(f"path,label\n{row}\n")
        changes = ONE_STAGE | {"data.corrections": table}
        run = tiny.train_run(None, tmp_path / f"round{index}", changes, from_run=run, base={}).run
    assert not plan_run(None, run, changes, from_run=tmp_path / "round0").start.run.state.remaining_stages
    table.unlink()
    shutil.rmtree(tmp_path / "round0")
    labels = {sample.path: sample.label for sample in plan_run(None, run, redo=1).start.run.samples}
    assert (labels["ant/0_1.png"], labels["bee/1_1.png"]) == ("bee", "cat")
    assert get_stems(read_samples(run), "test") == get_stems(read_samples(finished_run), "test")
    assert not plan_run(None, run, {"data.corrections": []}, redo=1).start.correction_tables


def test_exported_keras_file_knows_what_it_has_seen(data_directory, finished_run, tmp_path):
    export_model(finished_run, "keras", False, tmp_path / "m.keras", None, 1, with_provenance=True)
    run = tiny.train_run(data_directory, tmp_path / "run", ONE_STAGE | {"seed": 5}, weights=tmp_path / "m.keras").run
    assert get_stems(read_samples(run), "test") == get_stems(read_samples(finished_run), "test")
    assert tiny.are_weights_equal(tiny.read_weights(run / "stage0.hdf5"), tiny.read_weights(finished_run / "best.hdf5"))


def test_labels_in_memory_train_resume_and_evaluate(data_directory, finished_run, tmp_path):
    pairs = [(file, file.parent.name) for file in sorted(data_directory.glob("*/*.png"))]
    pipeline.train(pairs, tmp_path / "run", overrides=tiny.TINY_SETTINGS, stage=1)
    pipeline.train(None, tmp_path / "run")
    assert tiny.read_log(tmp_path / "run") == tiny.read_log(finished_run)
    assert pipeline.evaluate(tmp_path / "run", pairs[:20], split="all")["images"] == 20


def test_runs_are_ranked_by_one_measure(finished_run):
    def create_state(monitor, loss, accuracy):
        state = RunDirectory(finished_run).read_checkpoint(with_weights=False).state
        result = state.best.model_copy(update={"val_loss": loss, "val_accuracy": accuracy})
        config = state.config.replace_settings({"monitor": monitor})
        return state.replace_fields(config=config, stages={result.stage: StageState(best=result)})

    assert rank_runs([create_state("val_accuracy", 0.9, 0.5), create_state("val_loss", 0.2, 0.9)]) == (
        [1, 0],
        "val_loss",
    )
    assert rank_runs([create_state("val_accuracy", 0.2, 0.5), create_state("val_accuracy", 0.9, 0.9)]) == (
        [1, 0],
        "val_accuracy",
    )


def test_finished_run_of_format_1_predicts_reports_and_trains_on(tmp_path):
    run, data = (
        shutil.copytree(tiny.FIXTURES / "format1_finished", tmp_path / "run"),
        tiny.FIXTURES / "format1_data.zip",
    )
    (run / "run.json").write_text(json.dumps({"format": 1, "data": str(data)}))
    old, log = json.loads((run / "metrics.json").read_text()), tiny.read_csv_rows(run / "log.csv")
    assert pipeline.load(run).predict(np.zeros((8, 8, 3), "uint8"))[0].familiar is None
    rewrite_report(run)
    new = json.loads((run / "metrics.json").read_text())
    assert new["test"]["loss"] == pytest.approx(old["test"]["loss"], rel=1e-4)
    assert all(new[key] == old[key] for key in ("test_accuracy", "val_loss", "best_stage", "parameters", "classes"))
    tiny.train_run(None, run, {"stage3.epochs": 3}, base={})
    assert tiny.read_csv_rows(run / "log.csv")[:-1] == log
    tiny.train_run(None, run, {"stage2.momentum": 0.5}, base={}, redo=2)
    assert tiny.read_csv_rows(run / "log.csv")[:2] == log[:2]
