"""`stagefit inspect`: an audit report, a plot of the class counts, and grids of the model's inputs and groups."""

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from pipeline.common.atomic import write_atomic
from pipeline.common.cache import open_cache
from pipeline.common.errors import UserError
from pipeline.config import Config
from pipeline.data.audit import AuditReport, audit_dataset
from pipeline.data.dataset import check_lost_fraction, load_dataset
from pipeline.data.image_loader import PLAIN_VIEW, ImageLoader
from pipeline.data.manifest import Sample
from pipeline.data.readers.layouts import check_outside_data
from pipeline.data.splits import split_dataset
from pipeline.data.spreadsheet import format_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

_BATCH_SIZE = 32
_AUGMENTED_SAMPLE_COUNT = 5
_AUGMENTED_VIEW_COUNT = 7


def inspect_dataset(source: Path, config: Config, output_directory: Path) -> tuple[AuditReport, list[Path]]:
    """Write the plots and left_out.csv to `output_directory`. Return the report and the paths of those files."""
    check_outside_data(output_directory, source, "out")
    with open_cache(config) as cache:
        dataset = load_dataset(source, config, cache)
        if not dataset.samples:
            check_lost_fraction(dataset, config.data)
            raise UserError(f"No image of {source} is left. Check data.classes and data.exclude.")
        dataset, _, group_summary = split_dataset(dataset, config)
        report = audit_dataset(dataset, group_summary)
        from pipeline.reporting import image_grids, plots
        from pipeline.reporting.figures import save_figure

        train_samples = [sample for sample in dataset.samples if sample.split == "train"] or dataset.samples
        batch_indices = np.random.default_rng(config.seed).permutation(len(train_samples))[:_BATCH_SIZE]
        batch = [train_samples[index] for index in batch_indices]
        loader = ImageLoader(dataset.root, config.replace_settings(dataset.choices), cache)
        grids = {"batch.png": [(sample, PLAIN_VIEW) for sample in batch]}
        if config.augment.changes_images:
            views = [PLAIN_VIEW, *range(_AUGMENTED_VIEW_COUNT)]
            grids["augmentations.png"] = [
                (sample, view) for sample in batch[:_AUGMENTED_SAMPLE_COUNT] for view in views
            ]
        figures: dict[str, Figure | Image] = {"classes.png": plots.plot_class_counts(report["classes"])}
        for name, cells in grids.items():
            images = [loader.load_view(sample, view) for sample, view in cells]
            figures[name] = image_grids.plot_captioned_images(
                images, [_format_caption(sample, view) for sample, view in cells]
            )
        if group_summary["examples"]:
            figures["groups.png"] = _plot_groups(group_summary["examples"], dataset.samples, loader)
    figure_paths = [save_figure(figure, output_directory / name) for name, figure in figures.items()]
    excluded_path = output_directory / "left_out.csv"
    excluded_rows = ((entry.path, entry.reason) for entry in dataset.excluded)
    write_atomic(excluded_path, format_csv(("path", "reason"), excluded_rows))
    return report, [*figure_paths, excluded_path]


def _plot_groups(examples: list[list[str]], samples: list[Sample], loader: ImageLoader) -> Figure:
    """Return a contact sheet with one row for each list of paths in `examples`."""
    from pipeline.reporting.image_grids import plot_captioned_images

    sample_by_path = {sample.path: sample for sample in samples}
    column_count = max(map(len, examples))
    images = []
    captions = []
    for paths in examples:
        row_images = [loader.load_view(sample_by_path[path], PLAIN_VIEW) for path in paths]
        padding_count = column_count - len(paths)
        images += row_images + [np.full_like(row_images[0], 255)] * padding_count
        captions += [PurePosixPath(path).stem for path in paths] + [""] * padding_count
    return plot_captioned_images(images, captions, column_count)


def _format_caption(sample: Sample, view: int) -> str:
    if view == PLAIN_VIEW:
        return sample.label or "no label"
    return f"view {view + 1}"
