"""Random sequences of commands and changes to the data, through the real plan and the real `apply_snapshot`.

No arithmetic runs. A model's one weight is an index into `RunHistory.seen_images`, which records what those weights
have really trained on. That record is independent of the product's own, and names images whatever their files.
"""

import itertools
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import tiny
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pipeline import UserError
from pipeline.models.artifact import ValidationResult, read_model_artifact
from pipeline.runs.directory import RunDirectory
from pipeline.runs.initialization import RunSetup
from pipeline.runs.pending_request import track_pending_request
from pipeline.runs.plan import apply_plan, create_plan, list_stages_to_train
from pipeline.runs.request import create_request
from pipeline.runs.snapshot import StageSnapshot, apply_snapshot, get_snapshot
from pipeline.runs.state import EpochRecord, StageState

ARCHITECTURE = '{"config": {"layers": [{"config": {"name": "head_temperature"}}]}}'
BASE_SETTINGS = tiny.TINY_SETTINGS | {"stage1.epochs": 1, "stage2.epochs": 1, "stage3.epochs": 0}
CLASSES = ("ant", "bee")
CHANGED_VALUES = {
    "notes": "x",
    "stage1.momentum": 0.5,
    "stage2.momentum": 0.5,
    "stage2.epochs": 2,
    "seed": 1,
    "data.test_fraction": 0.4,
}

run_names = st.sampled_from("abc")
seeds = st.integers(0, 1000)
overrides = st.just({}) | st.sampled_from([{key: value} for key, value in CHANGED_VALUES.items()])
stop_points = st.sampled_from(["end", "end", "end", "mid-stage", "first save", "finder"])


def get_weights_id(weights):
    return int(weights["head_logits"][0][0])


def get_image_names(samples, *splits):
    return {Path(sample.path).stem for sample in samples if sample.split in splits}


class SimulatedKill(Exception):
    pass


class RunHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.data_directory = self.root / "data"
        self.seen_images = [frozenset()]
        self.result_ids = set()
        self.expects_weights = {}  # by run path: whether the request before its first commit named a weights file
        self.image_indices = itertools.count(100)
        self.edit_count = 0

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize(has_test_directory=st.booleans())
    def create_first_run(self, has_test_directory):
        self.has_test_directory = has_test_directory
        self.train_directory = self.data_directory / "train" if has_test_directory else self.data_directory
        tiny.write_classes(self.train_directory, CLASSES, range(10))
        if has_test_directory:
            tiny.write_classes(self.data_directory / "test", CLASSES, range(10, 13))
        self.train("a", {}, None, "end")

    def run_command(self, run_name, changed_values, stop_point, **options):
        run_directory = RunDirectory(self.root / run_name)
        has_commit = run_directory.last_path.exists()
        inherits_settings = has_commit or options.get("from_run") or options.get("resume")
        values = changed_values if inherits_settings else BASE_SETTINGS | changed_values
        request = create_request(self.data_directory, run_directory.path, None, values, None, **options)
        contents = tiny.read_file_contents(run_directory.path)
        try:
            run, stage_indices = self.execute_request(request, run_directory, stop_point)
        except UserError as error:
            self.check_refusal(str(error), request, has_commit)
            new_contents = tiny.read_file_contents(run_directory.path)
            assert all(new_contents[path] == content for path, content in contents.items() if path.suffix == ".hdf5")
            return
        except SimulatedKill:
            return
        config = run_directory.read_checkpoint().state.config
        assert {key: config.flatten()[key] for key in changed_values} == changed_values, "an accepted setting is stored"
        if isinstance(run, RunSetup) and not run.weights_path and not self.has_test_directory:
            test_count = len(get_image_names(run.samples, "test"))
            assert config.data.test_fraction < 0.4 or test_count >= 0.25 * len(run.samples), "and has its effect"
        if stop_point == "end" and options.get("weights") != run_directory.best_path:
            contents = tiny.read_file_contents(run_directory.path)
            _, stage_indices = self.execute_request(request, run_directory, stop_point)
            assert not stage_indices, "a repeated command trains nothing"
            assert tiny.read_file_contents(run_directory.path) == contents, "and changes nothing"

    def check_refusal(self, message, request, has_commit):
        """Each refusal needs its documented cause to be present."""
        inherits_weights = request.start_paths or has_commit or request.run_directory in self.expects_weights
        causes = {
            r"^(\S+) was .* when this run trained": (has_commit or request.resume) and bool(request.overrides),
            "starts a run, but .* has begun already": has_commit and (request.weights or request.from_run),
            "have been changed, relabelled, moved or removed": self.edit_count > 0 and inherits_weights,
            r"data\.test_fraction=\S+ would give": inherits_weights,
            "cannot be combined with": not has_commit and request.redo,
        }
        assert any(re.search(pattern, message) and is_present for pattern, is_present in causes.items()), message

    def execute_request(self, request, run_directory, stop_point):
        """Do what `stagefit train` does, with a training method that only records what it saw."""
        with run_directory.lock():
            with track_pending_request(request, run_directory) as merged_request:
                plan = create_plan(merged_request, run_directory)
                run = plan.start.run
                self.check_pending_weights(request, run_directory, run)
                if stop_point == "finder":
                    raise SimulatedKill
                checkpoint = apply_plan(plan, self.initialize_checkpoint(run), run_directory)
            if stop_point == "first save":
                raise SimulatedKill
            stage_indices = list_stages_to_train(checkpoint.state, merged_request)
            for stage_index in stage_indices:
                snapshot = self.fit_stage(checkpoint, stage_index, finishes=stop_point == "end")
                checkpoint = run_directory.commit(apply_snapshot(checkpoint, snapshot))
                if stop_point != "end":
                    break
        return run, stage_indices

    def initialize_checkpoint(self, run):
        if not isinstance(run, RunSetup):
            return run
        weights = read_model_artifact(run.weights_path).weights if run.weights_path else self.create_weights(0, [])
        return run.create_checkpoint({}, ARCHITECTURE, weights)

    def check_pending_weights(self, request, run_directory, run):
        if run_directory.last_path.exists():
            return
        if request.start_paths:
            self.expects_weights[run_directory.path] = bool(request.weights)
        elif self.expects_weights.get(run_directory.path):
            assert run.weights_path, "requested weights are not forgotten"

    def create_weights(self, parent_id, samples):
        self.seen_images.append(self.seen_images[parent_id] | get_image_names(samples, "train", "val"))
        return {"head_logits": [np.array([len(self.seen_images) - 1], np.float32)]}

    def fit_stage(self, checkpoint, stage_index, finishes):
        epoch_count = checkpoint.state.config.get_stage(stage_index).epochs
        initial_weights = checkpoint.get_weights_at(checkpoint.state.best)
        snapshot = get_snapshot(checkpoint, stage_index) or StageSnapshot(
            stage_index=stage_index,
            stage_state=StageState(segments=[(0, epoch_count)]),
            weights=initial_weights,
            start_weights=initial_weights,
        )
        weights = self.create_weights(get_weights_id(snapshot.weights), checkpoint.samples)
        if not finishes:
            return replace(snapshot, weights=weights)
        if snapshot.best_weights:  # an extended stage may improve on its own result
            self.result_ids.discard(get_weights_id(snapshot.best_weights))
        self.result_ids.add(get_weights_id(weights))
        scores = {"stage": stage_index, "epoch": epoch_count, "val_loss": 1 / len(self.seen_images), "val_accuracy": 1}
        record = EpochRecord(**scores, learning_rate=0, loss=0, accuracy=0, seconds=0)
        state = snapshot.stage_state.replace_fields(epoch=epoch_count, finished=True, best=ValidationResult(**scores))
        return replace(snapshot, stage_state=state, weights=weights, best_weights=weights, log=(*snapshot.log, record))

    @rule(
        run_name=run_names, changed_values=overrides, redo=st.sampled_from([None, None, 1, 2]), stop_point=stop_points
    )
    def train(self, run_name, changed_values, redo, stop_point):
        self.run_command(run_name, changed_values, stop_point, redo=redo)

    @rule(
        run_name=run_names,
        parent_name=run_names,
        option=st.sampled_from(["from_run", "weights", "resume"]),
        changed_values=overrides,
        stop_point=stop_points,
    )
    def train_from_other_run(self, run_name, parent_name, option, changed_values, stop_point):
        if run_name != parent_name and (self.root / parent_name / "best.hdf5").exists():
            file_name = {"from_run": "", "weights": "best.hdf5", "resume": "last.hdf5"}[option]
            self.run_command(run_name, changed_values, stop_point, **{option: self.root / parent_name / file_name})

    def select_files_to_edit(self, seed, count):
        self.edit_count += 1
        paths = sorted(self.data_directory.rglob("*.*"))
        return [paths[index] for index in np.random.default_rng(seed).permutation(len(paths))[:count]]

    @rule()
    def add_images(self):
        tiny.write_classes(self.train_directory, CLASSES, [next(self.image_indices) for _ in range(3)])

    @rule(seed=seeds, count=st.sampled_from([3, 100]), side=st.sampled_from([24, 48]))
    def reencode_images(self, seed, count, side):
        for path in self.select_files_to_edit(seed, count):
            path.unlink()
            image = tiny.generate_image(*map(int, path.stem.split("_")), side)
            image.save(path.with_suffix(".jpg"), quality=90 + seed % 10, subsampling=0)

    @rule(seed=seeds)
    def relabel_image(self, seed):
        (path,) = self.select_files_to_edit(seed, 1)
        other_class = CLASSES[1] if path.parent.name == CLASSES[0] else CLASSES[0]
        path.rename(path.parent.with_name(other_class) / path.name)

    @precondition(lambda self: self.has_test_directory)
    @rule(seed=seeds)
    def move_between_splits(self, seed):
        for path in self.select_files_to_edit(seed, 2):
            other_split = "test" if path.parts[-3] == "train" else "train"
            path.rename(self.data_directory / other_split / path.parent.name / path.name)

    @invariant()
    def check_no_test_image_was_trained_on(self):
        for path in self.root.rglob("last.hdf5"):
            checkpoint = RunDirectory(path.parent).read_checkpoint()
            seen_images = self.seen_images[get_weights_id(checkpoint.weights)]
            assert not get_image_names(checkpoint.samples, "test") & seen_images

    @invariant()
    def check_no_result_is_destroyed(self):
        assert self.result_ids <= {get_weights_id(tiny.read_weights(path)) for path in self.root.rglob("stage?.hdf5")}


TestRunHistory = RunHistory.TestCase
TestRunHistory.settings = settings(max_examples=25, stateful_step_count=12, suppress_health_check=list(HealthCheck))
