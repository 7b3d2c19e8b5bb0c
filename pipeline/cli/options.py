"""The parser settings, arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

_DATA_HELP = "A directory of labelled images, a table of labels, or an archive of either."

DataArgument = Annotated[Path, Argument(metavar="DATA", help=_DATA_HELP)]
OptionalDataArgument = Annotated[
    Path | None, Argument(metavar="[DATA]", help=f"{_DATA_HELP} By default, the run's own data.")
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A run directory, or one checkpoint.")]
ImagesArgument = Annotated[list[Path], Argument(metavar="IMAGE_OR_DIR...")]

RunOption = Annotated[Path, Option("--run", metavar="DIR", help="The directory for the run's files.")]
ConfigOption = Annotated[
    str | None, Option("--config", metavar="C", help="A YAML file, or a name: fast, accurate, phone, food101...")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated.")
]
StageOption = Annotated[int | None, Option("--stage", metavar="N", help="Only this stage.")]
ResumeOption = Annotated[
    Path | None, Option("--resume", metavar="FILE", help="Resume from a last.hdf5, or a copy of one.")
]
WeightsOption = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="Start from the weights of any Keras checkpoint.")
]
RedoOption = Annotated[
    int | None, Option("--redo", metavar="N", help="Archive stage N and later ones, and train them again.")
]
FromRunOption = Annotated[
    Path | None, Option("--from", metavar="RUN", help="Start with that run's settings, split and stages.")
]
LrFindOption = Annotated[bool, Option("--lr-find", help="Plot loss against learning rate, suggest one, and stop.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def create_app() -> Typer:
    """Return an application with plain-text help and no commands."""
    return Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
