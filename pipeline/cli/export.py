"""The export command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from pipeline.cli.options import ModelArgument, create_app
from pipeline.cli.process import print_result

commands = create_app()


@commands.command("export")
def run_export(
    model: ModelArgument,
    output_path: Annotated[Path, Option("--out", metavar="PATH")],
    format_name: Annotated[Literal["keras", "savedmodel", "litert", "onnx", "web"], Option("--format")],
    int8: Annotated[bool, Option("--int8", help="Quantise the weights; for litert.")] = False,
    full_int8: Annotated[
        bool, Option("--full-int8", help="Integer inputs, outputs and operators, for accelerators; for litert.")
    ] = False,
    image_directory: Annotated[
        Path | None, Option("--images", metavar="DIR", help="Check on these, not the run's test images.")
    ] = None,
    max_image_count: Annotated[
        int | None, Option("--check", min=1, metavar="N", help="Images to check on: 24, or 200 in int8.")
    ] = None,
    with_provenance: Annotated[
        bool, Option("--with-provenance", help="Keep the settings and the record of images, for retraining; for keras.")
    ] = False,
    familiar: Annotated[
        bool, Option("--familiar", help="Add an output: whether an image is like the training images.")
    ] = False,
) -> None:
    """Write the model for another runtime, and check it there."""
    from pipeline.reporting.export_text import format_export_result
    from pipeline.services.export import export_model

    result = export_model(
        model,
        format_name,
        int8,
        output_path,
        image_directory,
        max_image_count,
        with_provenance=with_provenance,
        familiar=familiar,
        full_int8=full_int8,
    )
    print_result(format_export_result(result))
