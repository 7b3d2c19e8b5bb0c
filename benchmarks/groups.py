"""Group inference: its cost, its scaling, and the coverage of the 95% interval on bursts with random labels.

python benchmarks/groups.py cost DATA        # seconds that inference adds to a run; compare with a `fast` run's total
python benchmarks/groups.py scaling [--images 12500 25000 50000 100000]
python benchmarks/groups.py coverage [--seeds 20] [--conditions declared inferred ungrouped]
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from pipeline.common.environment import apply_default_environment

apply_default_environment()

import numpy as np  # noqa: E402 (it reads the environment)
from PIL import Image  # noqa: E402

from pipeline.common.cache import open_cache  # noqa: E402
from pipeline.config.loading import build_config  # noqa: E402
from pipeline.data.dataset import Dataset, load_dataset  # noqa: E402
from pipeline.data.groups import find_groups  # noqa: E402
from pipeline.data.manifest import Sample  # noqa: E402
from pipeline.data.scan import THUMBNAIL_SIDE, ImageMetadata  # noqa: E402
from pipeline.runs.request import create_request  # noqa: E402
from pipeline.services.train import train_run  # noqa: E402

BURST_COUNT = 40
BURST_SIZE = 10
TINY_MODEL = {"data.size": 28, "model.taps": [3]}
CONDITIONS = {
    "declared": {"data.group_column": "burst"},
    "inferred": {},
    "ungrouped": {"data.infer_groups": False},
}


def generate_burst(rng: np.random.Generator, side: int = 64) -> list[np.ndarray]:
    """Return shifted, noisy crops of one random scene."""
    max_shift = side // 4
    blocks = Image.fromarray(rng.integers(0, 250, (6, 6, 3), np.uint8))
    scene = np.asarray(blocks.resize((side + max_shift, side + max_shift), Image.Resampling.BILINEAR))
    return [
        scene[top : top + side, left : left + side] + rng.integers(0, 5, (side, side, 3), np.uint8)
        for top, left in rng.integers(0, max_shift, (BURST_SIZE, 2))
    ]


def time_inference(title: str, dataset: Dataset) -> None:
    dataset.get_near_duplicates()  # a run needs these without inference too
    start_time = time.perf_counter()
    grouping = find_groups(dataset, build_config().data)
    seconds = time.perf_counter() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{title}: {len(dataset.samples):,} images, {len(set(grouping.group_ids)):,} groups ({grouping.source}), "
        f"{seconds:.2f} s, process peak {peak_megabytes:.0f} MB"
    )


def measure_cost(arguments: argparse.Namespace) -> None:
    config = build_config()
    with open_cache(config) as cache:
        time_inference(arguments.data.name, load_dataset(arguments.data, config, cache))


def measure_scaling(arguments: argparse.Namespace) -> None:
    """Two classes are the worst case, because neighbors are searched within a class."""
    for image_count in arguments.images:
        rng = np.random.default_rng(0)
        dataset = Dataset(Path(), "", [], near_duplicate_pairs=[])
        for burst_index in range(image_count // BURST_SIZE):
            label = "ab"[burst_index % 2]
            for pixels in generate_burst(rng, THUMBNAIL_SIDE):
                digest = rng.bytes(16).hex()
                dataset.samples.append(Sample(f"{label}/IMG_{len(dataset.samples)}.jpg", label, digest=digest))
                dataset.image_metadata.append(ImageMetadata(digest, 64, 64, pixels.tobytes()))
        time_inference(f"{image_count // BURST_SIZE:,} numbered bursts", dataset)


def write_burst_tables(directory: Path, seed: int) -> None:
    """Write bursts with random names and labels, listed in plain.csv and, with a column `burst`, in grouped.csv."""
    rng = np.random.default_rng(seed)
    rows = [("path", "label", "burst")]
    for burst_index, class_index in enumerate(rng.permutation(BURST_COUNT) % 2):
        for pixels in generate_burst(rng):
            rows.append((f"{rng.bytes(6).hex()}.jpg", "ab"[class_index], f"b{burst_index}"))
            Image.fromarray(pixels).save(directory / rows[-1][0])
    (directory / "plain.csv").write_text("\n".join(",".join(row[:2]) for row in rows))
    (directory / "grouped.csv").write_text("\n".join(",".join(row) for row in rows))


def measure_coverage(arguments: argparse.Namespace) -> None:
    intervals = {(name, key): [] for name in arguments.conditions for key in ("test", "cross_validation")}
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_directory = Path(temporary_directory, "data")
            data_directory.mkdir()
            write_burst_tables(data_directory, seed)
            for name in arguments.conditions:
                settings = CONDITIONS[name]
                table = data_directory / ("grouped.csv" if "data.group_column" in settings else "plain.csv")
                run_directory = Path(temporary_directory, name)
                train_run(create_request(table, run_directory, "fast", TINY_MODEL | settings, None))
                metrics = json.loads((run_directory / "metrics.json").read_text())
                for key in ("test", "cross_validation"):
                    intervals[name, key].append(metrics[key]["interval"])
                    print(f"seed {seed}, {name}, {key}: {metrics[key]['interval']}", file=sys.stderr)
    for (name, key), values in intervals.items():
        covered_count = sum(low <= 0.5 <= high for low, high in values)
        low, high = np.mean(values, axis=0)
        print(f"{name}, {key}: holds 50% in {covered_count} of {len(values)} seeds; mean {low:.0%} to {high:.0%}")


parser = argparse.ArgumentParser()
commands = parser.add_subparsers(required=True)
cost_parser = commands.add_parser("cost")
cost_parser.add_argument("data", type=Path)
cost_parser.set_defaults(measure=measure_cost)
scaling_parser = commands.add_parser("scaling")
scaling_parser.add_argument("--images", type=int, nargs="+", default=[12_500, 25_000, 50_000, 100_000])
scaling_parser.set_defaults(measure=measure_scaling)
coverage_parser = commands.add_parser("coverage")
coverage_parser.add_argument("--seeds", type=int, default=20)
coverage_parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=["declared", "inferred"])
coverage_parser.set_defaults(measure=measure_coverage)
parsed_arguments = parser.parse_args()
parsed_arguments.measure(parsed_arguments)
