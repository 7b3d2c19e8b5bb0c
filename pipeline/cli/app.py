"""The `stagefit` application, which merges the `commands` of each command module.

A command imports its service when it runs, so that help and usage errors load no heavy library.
"""

from typing import Annotated, NoReturn

import typer

from pipeline import __version__
from pipeline.cli import data, export, labelling, prediction, reports, training
from pipeline.cli.options import create_app
from pipeline.cli.process import print_result, run_process

app = create_app()
for command_module in (training, prediction, reports, labelling, export, data):  # in the order of the help text
    app.add_typer(command_module.commands)


def main(application: typer.Typer = app) -> NoReturn:
    run_process(application)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"stagefit {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A directory of labelled images in, a fine-tuned and evaluated Keras classifier out."""
