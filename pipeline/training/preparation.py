"""From a run's setup to its first checkpoint. TensorFlow takes seconds to import, so it is imported only on demand."""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.common.cache import open_cache
from pipeline.config import STAGE_INDICES, ConfigScope, ResolvedConfig, filter_keys_by_scope
from pipeline.config.loading import build_config, read_config_file
from pipeline.data.image_loader import ImageLoader
from pipeline.data.readers.layouts import get_data_root
from pipeline.data.sampler import Sampler
from pipeline.models.artifact import is_keras_export, read_model_artifact, read_model_metadata
from pipeline.models.frozen import build_frozen_model, describe_architecture
from pipeline.models.hdf5 import Weights
from pipeline.models.registry import check_model_config, get_backbone, has_patch_head
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.correction_history import list_correction_tables
from pipeline.runs.directory import RunDirectory
from pipeline.runs.initialization import RunSetup
from pipeline.runs.plan import create_plan
from pipeline.runs.request import TrainingRequest
from pipeline.runs.state import RunState
from pipeline.tasks import Task
from pipeline.training.model_selection import Selection, select_model
from pipeline.training.patch_fit import require_normal_index

if TYPE_CHECKING:
    from pipeline.training.gradient.stage_model import StageModel

type KerasModel = Any


class ModelFactory:
    """Builds the run's Keras model when it is first needed, and keeps it for later stages."""

    def __init__(self) -> None:
        self._model: KerasModel | None = None

    def get_model(self, config: ResolvedConfig, task: Task) -> KerasModel:
        """Return the model, whose weights are arbitrary. An invalid `train_from` is refused now, not hours later."""
        if self._model is None:
            from pipeline.models.keras.network import build_model
            from pipeline.models.keras.subgraph import get_split_index

            _join_cluster()
            check_model_config(config)
            self._model = build_model(config, task)
            for stage_index in STAGE_INDICES:
                if config.get_stage(stage_index).epochs:
                    get_split_index(self._model, config, stage_index)
        return self._model

    def replace_head(self, config: ResolvedConfig, task: Task) -> tuple[str, list[str]]:
        """Switch to the head that `config` describes. Return the architecture JSON and its weighted layers in order."""
        self._model = None
        architecture, weighted_layers = describe_architecture(config, task)
        return architecture, [layer.name for layer in weighted_layers]


def _join_cluster() -> None:
    """A process must join its cluster before TensorFlow runs anything."""
    from pipeline.training.gradient.distributed import get_distributed_context

    get_distributed_context()


@contextmanager
def open_image_loader(state: RunState) -> Iterator[ImageLoader]:
    config = state.resolve_config()
    with open_cache(config) as cache:
        yield ImageLoader(get_data_root(Path(state.source)), config, cache)


def prepare_checkpoint(run: Checkpoint | RunSetup, model_factory: ModelFactory, needs_keras: bool) -> Checkpoint:
    """Return the checkpoint that training starts from. A `RunSetup` gets its choices and initial weights here.

    With `needs_keras` the Keras model is built too, so that settings which do not fit it fail before any commit.
    """
    if needs_keras:
        _join_cluster()
    if isinstance(run, Checkpoint):
        if needs_keras:
            model_factory.get_model(run.state.resolve_config(), run.state.task)
        return run
    task = run.state.task
    requested_values = run.state.resolve_config().flatten()
    selection = _select_model(run)
    choices = {key: value for key, value in selection.config.flatten().items() if value != requested_values[key]}
    run = replace(run, state=run.state.replace_fields(larger_size=selection.larger_size))
    config = selection.config.resolve({})
    check_model_config(config)
    if config.model.head == "patch" and config.task != "anomaly":
        require_normal_index(config, task)
    if not needs_keras and (frozen_model := _load_frozen_model(run, config, selection.weights)):
        return run.create_checkpoint(choices, *frozen_model)
    from pipeline.models.keras.network import serialize_architecture

    model = model_factory.get_model(config, task)
    weights = _load_initial_weights(model, config, task.classes, run.weights_path)
    return run.create_checkpoint(choices, serialize_architecture(model), weights)


def _load_frozen_model(
    setup: RunSetup, config: ResolvedConfig, trial_weights: Weights | None
) -> tuple[str, Weights] | None:
    """Return the model for stages that solve their head anew, or None if only Keras can load its weights."""
    task = setup.state.task
    if setup.weights_path is None:
        return build_frozen_model(config, task, trial_weights)
    metadata = read_model_metadata(setup.weights_path)
    if metadata is None or is_keras_export(setup.weights_path):
        return None
    # Otherwise the file's head is the starting point, and Keras matches its outputs to the classes.
    if not (setup.state.previous or has_patch_head(config) or has_patch_head(metadata.config)):
        return None
    values = config.flatten()
    artifact_values = metadata.config.flatten()
    backbone_keys = set(filter_keys_by_scope(values, ConfigScope.MODEL)) - {"task", "model.head", "model.centres"}
    if any(values[key] != artifact_values[key] for key in backbone_keys):
        return None
    return build_frozen_model(config, task, read_model_artifact(setup.weights_path).weights)


def _select_model(setup: RunSetup) -> Selection:
    config = setup.state.resolve_config()
    choices = {}
    if setup.weights_path and is_keras_export(setup.weights_path):
        from pipeline.models.keras.weights.keras_files import infer_model_settings

        values = config.flatten()
        file_settings = infer_model_settings(setup.weights_path)
        choices = {key: value for key, value in file_settings.items() if values[key] == "auto"}
    config = config.resolve(choices)
    root = get_data_root(Path(setup.state.source))
    with open_cache(config) as cache:
        selection = select_model(config, setup.samples, setup.state.task, np.array(setup.group_ids), cache, root)
    if selection.weights and get_backbone(config).needs_keras:
        gc.collect()  # the trials' Keras models are in reference cycles, and would stay in memory
    return selection


def _load_initial_weights(model: KerasModel, config: ResolvedConfig, classes: list[str], path: Path | None) -> Weights:
    from pipeline.models.keras.weights.initialization import (
        initialize_weights,
        load_external_weights,
        load_native_weights,
    )
    from pipeline.models.keras.weights.keras_files import match_keras_weights

    if path is None:
        return initialize_weights(model, config)
    if read_model_metadata(path) is None:
        return load_external_weights(model, classes, path)
    artifact = read_model_artifact(path).without_refit()
    weights = artifact.weights
    if is_keras_export(path):
        weights = match_keras_weights(path, [layer for layer in model.layers if layer.weights]) | weights
    return load_native_weights(model, classes, path, weights, artifact.metadata.task.classes)


def build_stage_model(
    checkpoint: Checkpoint,
    stage_index: int,
    model_factory: ModelFactory,
    image_loader: ImageLoader,
    is_resumed: bool = False,
) -> StageModel:
    """Return a gradient stage's model at the run's best weights, or, if `is_resumed`, at the checkpoint's latest."""
    from pipeline.training.gradient.distributed import get_distributed_context
    from pipeline.training.gradient.stage_model import StageModel

    state = checkpoint.state
    config = state.resolve_config()
    model = model_factory.get_model(config, state.task)
    context = get_distributed_context()
    replica_count = context.strategy.num_replicas_in_sync
    sampler = Sampler(config, state.task, checkpoint.samples, context.worker_count, context.worker_index, replica_count)
    weights = checkpoint.weights if is_resumed else checkpoint.get_weights_at(state.best)
    policy = state.stages[stage_index].policy if is_resumed else None
    return StageModel(model, config, stage_index, weights, sampler, image_loader, policy)


@dataclass(frozen=True)
class ScratchStage:
    stage_model: StageModel
    state: RunState
    has_initial_weights: bool


@contextmanager
def open_scratch_stage(request: TrainingRequest) -> Iterator[ScratchStage]:
    """Yield the request's first stage with Adam and in float, in a temporary run that leaves no trace."""
    run_directory = RunDirectory(request.run_directory)
    config_path = run_directory.config_path
    overrides = (read_config_file(config_path) if config_path.is_file() else {}) | request.overrides
    if overrides.get("data.corrections"):
        tables = list_correction_tables(run_directory.path, build_config(overrides), request.correction_tables)
        overrides["data.corrections"] = [str(path) for path in tables]
    data = request.data or run_directory.get_data_source()
    with tempfile.TemporaryDirectory() as directory:
        scratch_request = replace(request, data=data, run_directory=Path(directory), overrides=overrides)
        start = create_plan(scratch_request, RunDirectory(Path(directory))).start
    config = start.run.state.config
    stage_index = next((index for index in STAGE_INDICES if config.get_stage(index).epochs), 1)
    adam_settings = {f"stage{stage_index}.optimizer": "adam", f"stage{stage_index}.epochs": 1, "speed.int8": False}
    run = start.replace_state(config=config.replace_settings(adam_settings)).run
    model_factory = ModelFactory()
    checkpoint = prepare_checkpoint(run, model_factory, needs_keras=True)
    with open_image_loader(checkpoint.state) as image_loader:
        stage_model = build_stage_model(checkpoint, stage_index, model_factory, image_loader)
        yield ScratchStage(stage_model, checkpoint.state, has_initial_weights=bool(checkpoint.state.stages))
