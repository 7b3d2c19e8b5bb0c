"""The training commands, and the applications behind train_stage1.py and train_stage2.py."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from pipeline.cli.formatting import format_sanity_result
from pipeline.cli.options import (
    ConfigOption,
    DataArgument,
    FromRunOption,
    LrFindOption,
    OptionalDataArgument,
    RedoOption,
    ResumeOption,
    RunOption,
    SetOption,
    StageOption,
    WeightsOption,
    create_app,
)
from pipeline.cli.process import format_hint, print_result
from pipeline.common.logging import logger

if TYPE_CHECKING:
    from pipeline.runs.request import TrainingRequest

DEMO_CONFIG = "demo"

commands = create_app()
stage1_app = create_app()
stage2_app = create_app()


@commands.command("demo")
def run_demo(
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="For the images and the run.")] = Path(
        "stagefit-demo"
    ),
) -> None:
    """Train all three stages on handwritten digits."""
    from pipeline.data.digits import write_digits

    data_directory = output_directory / "digits"
    run_directory = output_directory / "run"
    write_digits(data_directory)
    _train_and_print(_create_request(data_directory, run_directory, DEMO_CONFIG, None, None))
    print_result(
        f"\nThe demo wrote 1,797 digits to {data_directory} and trained on them in {run_directory}. Open the report.\n"
        "For your own images, put each class in a directory of its own, then:\n"
        "  stagefit train my_images --run runs/first\n  stagefit predict runs/first new.jpg"
    )


@commands.command("train")
def run_train(
    run_directory: RunOption,
    data: OptionalDataArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    stage: StageOption = None,
    lr_find: LrFindOption = False,
    resume: ResumeOption = None,
    weights: WeightsOption = None,
    redo: RedoOption = None,
    from_run: FromRunOption = None,
) -> None:
    """Train, evaluate and write a report. Repeat the command to resume."""
    request = _create_request(data, run_directory, config, overrides, stage, resume, weights, redo, from_run)
    if lr_find:
        _print_learning_rate_suggestion(request)
        return
    is_new_run = not (run_directory / "last.hdf5").exists()
    has_chosen_backbone = config or weights or from_run or resume or "model.backbone" in request.overrides
    _train_and_print(request)
    if is_new_run and not has_chosen_backbone:
        logger.info("A newer backbone usually does better: try --config fast, --config accurate or --config phone.")


@commands.command("lr-find")
def run_lr_find(
    run_directory: RunOption,
    data: OptionalDataArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    stage: Annotated[int | None, Option(metavar="N", help="By default, the next one to train.")] = None,
    weights: WeightsOption = None,
    redo: RedoOption = None,
    from_run: FromRunOption = None,
) -> None:
    """Plot loss against learning rate, and suggest one."""
    request = _create_request(data, run_directory, config, overrides, stage, None, weights, redo, from_run)
    _print_learning_rate_suggestion(request)


@commands.command("sanity")
def run_sanity(
    data: DataArgument, config: ConfigOption = None, overrides: SetOption = None, weights: WeightsOption = None
) -> None:
    """Check the first loss, and that a few images can be overfitted."""
    with tempfile.TemporaryDirectory() as empty_directory:
        _check_sanity_and_exit(_create_request(data, empty_directory, config, overrides, None, weights=weights))


@commands.command("sweep")
def run_grid_search(
    data: DataArgument,
    run_directory: RunOption,
    config: ConfigOption = None,
    overrides: SetOption = None,
    stage: StageOption = None,
    vary: Annotated[list[str] | None, Option(metavar="K=A,B", help="A setting's values. May be repeated.")] = None,
) -> None:
    """Train every combination of some settings, and keep the best on validation."""
    from pipeline.cli.reports import run_compare
    from pipeline.reporting.text import format_training_result
    from pipeline.services.sweep import run_sweep

    result = run_sweep(_create_request(data, run_directory, config, overrides, stage), vary or [])
    run_compare(result.run_directories, None, run_directory / "comparison.html")
    print_result(f"\n{format_training_result(result.best_result)}")


@stage1_app.command("stage1")
def run_stage1(
    run_directory: RunOption,
    data: OptionalDataArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    lr_find: LrFindOption = False,
    sanity: Annotated[bool, Option("--sanity", help="Check the first loss, overfit a few images, and stop.")] = False,
    resume: ResumeOption = None,
    weights: WeightsOption = None,
    redo: RedoOption = None,
    from_run: FromRunOption = None,
) -> None:
    """Train the head on a frozen backbone."""
    if sanity and lr_find:
        raise typer.BadParameter("give --lr-find or --sanity, not both.")
    request = _create_request(data, run_directory, config, overrides, 1, resume, weights, redo, from_run)
    if sanity:
        _check_sanity_and_exit(request)
    elif lr_find:
        _print_learning_rate_suggestion(request)
    else:
        _train_and_print(request)


@stage2_app.command("stage2")
def run_stage2(
    run_directory: RunOption,
    data: OptionalDataArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    lr_find: LrFindOption = False,
    stage: Annotated[int | None, Option(min=2, max=3, metavar="N", help="Only this stage.")] = None,
    resume: ResumeOption = None,
    weights: WeightsOption = None,
    redo: RedoOption = None,
    from_run: FromRunOption = None,
) -> None:
    """Fine-tune the backbone's top, in stages 2 and 3."""
    request = _create_request(data, run_directory, config, overrides, stage or (2, 3), resume, weights, redo, from_run)
    if lr_find:
        _print_learning_rate_suggestion(request)
    else:
        _train_and_print(request)


def _create_request(*arguments: Any, **options: Any) -> TrainingRequest:
    from pipeline.runs.request import create_request

    return create_request(*arguments, **options)


def _train_and_print(request: TrainingRequest) -> None:
    from pipeline.reporting.text import format_training_result
    from pipeline.services.train import train_run

    result = train_run(request)
    if result.metrics:  # only the chief worker has them
        print_result(format_training_result(result))


def _print_learning_rate_suggestion(request: TrainingRequest) -> None:
    from pipeline.services.lr_find import find_learning_rate

    suggestion = find_learning_rate(request)
    options = " ".join(map(format_hint, suggestion.hints))
    print_result(f"Plot: {suggestion.plot_path}\nTo train at the suggested rate: {options}")


def _check_sanity_and_exit(request: TrainingRequest) -> None:
    from pipeline.services.sanity import run_sanity_check

    result = run_sanity_check(request)
    print_result(format_sanity_result(result))
    raise typer.Exit(0 if result.passed else 1)
