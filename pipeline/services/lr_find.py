"""The learning-rate finder as a command. It commits nothing: a new run directory only remembers its request."""

from pathlib import Path
from typing import NamedTuple

from pipeline.common.errors import Argument, Hint, Setting, UserError
from pipeline.common.logging import logger
from pipeline.graph.hardware import describe_device
from pipeline.runs.directory import RunDirectory
from pipeline.runs.pending_request import track_pending_request
from pipeline.runs.plan import create_plan, list_stages_to_train
from pipeline.runs.request import TrainingRequest
from pipeline.services.train import lock_run
from pipeline.training.methods import get_training_method
from pipeline.training.preparation import ModelFactory, build_stage_model, open_image_loader, prepare_checkpoint


class LearningRateSuggestion(NamedTuple):
    plot_path: Path
    hints: tuple[Hint, ...]
    """The arguments and settings that train the stage at the suggested rate."""


def find_learning_rate(request: TrainingRequest) -> LearningRateSuggestion:
    """Run a range test on the requested stage, or else on the next one, and write its plot."""
    run_directory = RunDirectory(request.run_directory)
    model_factory = ModelFactory()
    with lock_run(request, run_directory) as request:
        with track_pending_request(request, run_directory) as request:
            run = create_plan(request, run_directory).start.run
            stage_index = (list_stages_to_train(run.state, request) or request.stages)[0]
            stage_config = run.state.config.get_stage(stage_index)
            if not get_training_method(run.state.config, stage_index).has_steps:
                raise UserError(
                    t"stage{stage_index}.optimizer is {stage_config.optimizer}, which has no rate to find. "
                    t"Name another {Argument('stage')}."
                )
            logger.info(describe_device())
            checkpoint = prepare_checkpoint(run, model_factory, needs_keras=True)
        from pipeline.reporting.figures import save_figure
        from pipeline.reporting.plots import plot_range_test
        from pipeline.training.gradient.lr_finder import run_range_test

        state = checkpoint.state
        if not run_directory.last_path.exists():
            run_directory.update_marker(data=state.source)
            run_directory.write_config(state.config, overwrite_edits=True)
        with open_image_loader(state) as image_loader:
            stage_model = build_stage_model(checkpoint, stage_index, model_factory, image_loader)
            range_test = run_range_test(stage_model, checkpoint.get_weights_at(state.best), state.config.finder)
        is_cyclic = stage_config.schedule == "cyclic"
        plot_path = run_directory.plot_directory / f"lr_find_stage{stage_index}.png"
        save_figure(plot_range_test(stage_index, range_test, is_cyclic), plot_path)
    hints: list[Hint] = []
    if request.redo or stage_index in state.stages:
        hints.append(Argument("redo", request.redo or stage_index))
    if is_cyclic:
        hints.append(Setting(f"stage{stage_index}.min_learning_rate", f"{range_test.low:g}"))
    hints.append(Setting(f"stage{stage_index}.learning_rate", f"{range_test.high:g}"))
    return LearningRateSuggestion(plot_path, tuple(hints))
