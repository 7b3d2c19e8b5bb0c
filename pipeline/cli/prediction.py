"""The commands that apply a trained model: evaluate, predict, serve and explain."""

import json
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from pipeline.cli.options import (
    ConfigOption,
    ImagesArgument,
    JsonOption,
    ModelArgument,
    OptionalDataArgument,
    SetOption,
    create_app,
)
from pipeline.cli.process import print_json, print_result
from pipeline.common.errors import Argument, UserError, format_list
from pipeline.common.logging import logger

if TYPE_CHECKING:
    from pipeline.services.predict import PredictionJob
    from pipeline.tasks import Prediction

commands = create_app()


@commands.command("evaluate")
def run_evaluate(
    model: ModelArgument,
    data: OptionalDataArgument = None,
    config: ConfigOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    split: Annotated[
        Literal["train", "val", "test", "all"] | None, Option(help="By default test, or all if there is none.")
    ] = None,
) -> None:
    """Score a model on labelled images, class by class."""
    from pipeline.config.loading import parse_overrides
    from pipeline.reporting.text import format_scores
    from pipeline.services.evaluate import evaluate_model

    scores = evaluate_model(model, data, parse_overrides(config, overrides), split)
    if as_json:
        print_json(scores)
    else:
        print_result(format_scores(scores))


@commands.command("predict")
def run_predict(
    model: ModelArgument,
    images: ImagesArgument,
    top_count: Annotated[int, Option("--top", min=1, metavar="K", help="Classes to show.")] = 3,
    as_json: JsonOption = False,
    csv_path: Annotated[Path | None, Option("--csv", metavar="F", help="Write a CSV file.")] = None,
    sort_directory: Annotated[
        Path | None, Option("--sort", metavar="DIR", help="Copy the images into a directory for each label.")
    ] = None,
    link: Annotated[bool, Option("--link", help="With --sort, make symbolic links instead of copies.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Keep running, and answer each new file once. --json prints an object a line.")
    ] = False,
    journal_path: Annotated[
        Path | None, Option("--journal", metavar="F", help="With --watch, the record of the files already answered.")
    ] = None,
    overrides: SetOption = None,
) -> None:
    """Predict for image files and directories of any size."""
    from pipeline.config.loading import parse_overrides
    from pipeline.services.predict import PredictionJob

    if journal_path and not watch:
        raise UserError(t"{Argument('journal')} applies only to watching. Add {Argument('watch')}.")
    job = PredictionJob(model, images, top_count, csv_path, sort_directory, link, parse_overrides(None, overrides))
    if watch:
        _print_watched_predictions(job, journal_path, as_json)
        return
    with closing(job.stream_predictions()) as predictions:
        if as_json:
            _print_json_array(predictions)
        else:
            for prediction in predictions:
                if not csv_path:
                    _print_prediction(job, prediction)
    _log_summary(job)
    if job.skipped_paths:
        file_count = job.prediction_count + len(job.skipped_paths)
        raise UserError(f"{len(job.skipped_paths):,} of {file_count:,} files were skipped, as named above.")


@commands.command("serve")
def run_serve(
    model: ModelArgument,
    host: Annotated[
        str, Option("--host", metavar="ADDRESS", help="Any address but a loopback one needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65535, metavar="N", help="0 selects a free port.")] = 8000,
    api_key: Annotated[
        str | None,
        Option("--api-key", envvar="STAGEFIT_API_KEY", metavar="KEY", help="Clients send it as a bearer token."),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, Option("--allow-host", metavar="NAME", help="Accept this Host header too. May be repeated.")
    ] = None,
    max_megabytes: Annotated[int, Option(min=1, metavar="N", help="The limit on a request's body.")] = 32,
    max_megapixels: Annotated[int, Option(min=1, max=450, metavar="N", help="The limit on an image.")] = 64,
    overrides: SetOption = None,
) -> None:
    """Answer predictions over HTTP, with a page to try the model on."""
    from pipeline.config.loading import parse_overrides
    from pipeline.server.model_host import ModelHost
    from pipeline.server.security import check_api_key

    check_api_key(host, api_key)
    with ThreadPoolExecutor(1) as executor:  # the model loads while the web framework is imported
        loading = executor.submit(ModelHost, model, parse_overrides(None, overrides))
        from pipeline.server.limits import RequestLimits
        from pipeline.server.prediction import create_prediction_app
        from pipeline.server.runner import run_server

        model_host = loading.result()
    limits = RequestLimits(max_bytes=max_megabytes * 10**6, max_pixels=max_megapixels * 10**6)

    def announce_url(url: str) -> None:
        print(url, flush=True)
        logger.info(f"Serving {model}. Open that address, or POST an image to /predict. Ctrl+C stops the server.")

    run_server(create_prediction_app(model_host, limits, api_key, allowed_hosts or ()), host, port, announce_url)


@commands.command("explain")
def run_explain(
    model: ModelArgument, images: ImagesArgument, output_directory: Annotated[Path, Option("--out", metavar="DIR")]
) -> None:
    """Draw where in each photo the model finds its answer."""
    from pipeline.analysis.explanations import explain_images
    from pipeline.reporting.overlays import save_explanations

    for figure_path in save_explanations(explain_images(model, images), output_directory):
        print_result(figure_path)


def _print_prediction(job: PredictionJob, prediction: Prediction) -> None:
    from pipeline.reporting.predictions import format_prediction

    suffix = "  UNFAMILIAR" if prediction.familiar is False else ""
    print_result(f"{prediction.path}  {format_prediction(job.predictor.task, prediction)}{suffix}")


def _print_watched_predictions(job: PredictionJob, journal_path: Path | None, as_json: bool) -> None:
    from pipeline.services.predict import serialize_prediction

    with closing(job.watch_predictions(journal_path)) as predictions:
        for prediction in predictions:
            if as_json:
                print(json.dumps(serialize_prediction(prediction)))
            else:
                _print_prediction(job, prediction)
            sys.stdout.flush()


def _print_json_array(predictions: Iterable[Prediction]) -> None:
    """Print one element a line, as each arrives. Nothing is printed if the stream fails before its first element."""
    from pipeline.services.predict import serialize_prediction

    for index, prediction in enumerate(predictions):
        sys.stdout.write(",\n" if index else "[\n")
        sys.stdout.write(json.dumps(serialize_prediction(prediction)))
    print("\n]")


def _log_summary(job: PredictionJob) -> None:
    if job.unfamiliar_count:
        logger.warning(
            f"Unfamiliar: {job.unfamiliar_count:,} of {job.prediction_count:,}. "
            "They are unlike the training images, so their predictions are unreliable."
        )
    if job.csv_path:
        logger.info(f"Wrote {job.prediction_count:,} predictions to {job.csv_path}")
    if job.sorter:
        counts = (f"{name} {image_count:,}" for name, image_count in job.sorter.counts.most_common())
        logger.info(f"Sorted into {job.sorter.output_directory}: {format_list(counts, 12)}")
