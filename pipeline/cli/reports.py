"""The commands that write pages about runs: report, compare and review."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pipeline.cli.options import create_app
from pipeline.cli.process import print_result

commands = create_app()


@commands.command("report")
def run_report(run_directory: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Write a run's report.html and plots again."""
    from pipeline.services.report import rewrite_report

    print_result(rewrite_report(run_directory))


@commands.command("compare")
def run_compare(
    run_directories: Annotated[list[Path], Argument(metavar="DIR...", help="Run directories, or their parents.")],
    sort_column: Annotated[
        str | None, Option("--sort", metavar="COLUMN", help="By default, the best run comes first.")
    ] = None,
    output_path: Annotated[Path, Option("--out", metavar="PAGE", help="The sortable table and the curves.")] = Path(
        "comparison.html"
    ),
) -> None:
    """Compare runs on validation data."""
    from pipeline.reporting.run_comparison import format_comparison
    from pipeline.services.compare import compare_runs

    print_result(format_comparison(compare_runs(run_directories, sort_column, output_path)))


@commands.command("review")
def run_review(
    run_directory: Annotated[Path, Argument(metavar="RUN")],
    images: Annotated[list[Path] | None, Argument(metavar="[IMAGE_OR_DIR...]", help="Unlabelled images.")] = None,
    limit: Annotated[
        int, Option(min=1, max=5000, metavar="N", help="The maximum count of suspect labels, and of new images.")
    ] = 200,
    output_path: Annotated[Path | None, Option("--out", metavar="PAGE", help="By default, review.html in RUN.")] = None,
) -> None:
    """Write a page for correcting labels and labelling new images."""
    from pipeline.services.review import create_review_page

    print_result(create_review_page(run_directory, images or [], limit, output_path))
