"""The commands for data sets and the cache: inspect, download and cache."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline.cli.formatting import format_cache_clear_result, format_cache_usage
from pipeline.cli.options import ConfigOption, DataArgument, JsonOption, SetOption, create_app
from pipeline.cli.process import print_json, print_result
from pipeline.common.logging import logger

commands = create_app()


@commands.command("inspect")
def run_inspect(
    data: DataArgument,
    config: ConfigOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="For the plot and the sheets.")] = Path(
        "stagefit-inspect"
    ),
) -> None:
    """Summarise a data set and list its problems."""
    from pipeline.config.loading import build_config, parse_overrides
    from pipeline.reporting.text import format_audit_report
    from pipeline.services.inspect import inspect_dataset

    report, figure_paths = inspect_dataset(data, build_config(parse_overrides(config, overrides)), output_directory)
    if as_json:
        print_json(report)
    else:
        print_result(format_audit_report(report))
    logger.info(f"Wrote {', '.join(map(str, figure_paths))}")


@commands.command("download")
def run_download(
    name: Annotated[str, Argument(metavar="NAME", help="food101, caltech101, caltech256 or cifar10.")],
    output_directory: Annotated[Path, Argument(metavar="DIR")],
) -> None:
    """Fetch a public data set from its publisher."""
    from pipeline.data.download import download_dataset

    print_result(download_dataset(name, output_directory))


@commands.command("cache")
def run_cache(clear: Annotated[bool, Option("--clear", help="Delete everything in it.")] = False) -> None:
    """Show what the cache holds, or clear it."""
    from pipeline.services.cache import clear_cache, get_cache_usage

    if clear:
        print_result(format_cache_clear_result(clear_cache()))
    else:
        print_result(format_cache_usage(get_cache_usage()))
