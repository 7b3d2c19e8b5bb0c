"""Anomaly detection and the patch head on five public inspection sets. docs/defects.md says where to get them.

python benchmarks/defects.py tables DIR      # write the tables that the other commands and the peer read
python benchmarks/defects.py anomaly DIR [--normal 4 100] [--sets tiles cookies]
python benchmarks/defects.py threshold DIR [--seeds 3]
python benchmarks/defects.py patch DIR       # `fast` on the tiles, with all defects and with five
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pipeline
from pipeline.analysis.map_scoring import score_maps
from pipeline.services.evaluate import load_run_samples

COOKIES = "lfv/computer-vision-defect-detection/cookie-dataset/"
PATTERNS = {
    "aliens": (["lfv/aliens-dataset/normal/*"], ["lfv/aliens-dataset/anomaly/*"]),
    "cookies": (
        [f"{COOKIES}dataset-files/training-images/normal*", f"{COOKIES}test-images/*-normal*"],
        [f"{COOKIES}dataset-files/training-images/anom*", f"{COOKIES}test-images/*anom*"],
    ),
    "boards": (["lfv/circuitboard/t*/normal/*"], ["lfv/circuitboard/t*/anomaly/*"]),
    "bottle": (["bottle/dataset/bottle/*/good/*"], ["bottle/dataset/bottle/test/[bc]*/*"]),
}
SET_NAMES = ("tiles", *PATTERNS)
MAX_TEST_DEFECTS = 90
STATED_RATE = 0.05


class Row(NamedTuple):
    path: str
    label: str
    part: str


def list_tiles(directory: Path) -> list[Row]:
    """Sorted by the last number of the name, a tile's exposures rise from exp1."""
    rows = []
    for class_directory in sorted(directory.glob("tiles/MT_*")):
        label = class_directory.name.removeprefix("MT_")
        tile_index = 0
        previous_exposure = 9
        for path in sorted(class_directory.glob("Imgs/*.jpg"), key=lambda path: int(re.findall(r"\d+", path.name)[-1])):
            exposure = int(path.name[3])
            tile_index += exposure <= previous_exposure
            previous_exposure = exposure
            rows.append(Row(path.relative_to(directory).as_posix(), label, f"{label}{tile_index}"))
    return rows


def list_rows(directory: Path, name: str) -> list[Row]:
    if name == "tiles":
        return [row._replace(label="good" if row.label == "Free" else "defect") for row in list_tiles(directory)]
    rows = []
    for label, patterns in zip(("good", "defect"), PATTERNS[name]):
        for pattern in patterns:
            paths = sorted(path.relative_to(directory).as_posix() for path in directory.glob(pattern))
            rows += [Row(path, label, path) for path in paths]
    return rows


def split_rows(name: str, rows: list[Row], seed: int) -> tuple[list[Row], list[Row]]:
    """Return the normal training rows and the test rows. Seed 0 keeps the bottles' published split."""
    rng = random.Random(seed)
    shuffled = {}
    for label in ("good", "defect"):
        parts = sorted({row.part for row in rows if row.label == label})
        rng.shuffle(parts)
        shuffled[label] = [row for part in parts for row in rows if row.part == part]
    good_parts = list(dict.fromkeys(row.part for row in shuffled["good"]))
    test_parts = set(good_parts[: 15 if name == "tiles" else len(good_parts) * 2 // 5])
    if name == "bottle" and not seed:
        test_parts = {part for part in good_parts if "/test/" in part}
    train_rows = [row for row in shuffled["good"] if row.part not in test_parts]
    test_rows = [row for row in shuffled["good"] if row.part in test_parts]
    return train_rows, test_rows + shuffled["defect"][:MAX_TEST_DEFECTS]


def write_table(path: Path, train_rows: list[Row], test_rows: list[Row]) -> Path:
    rows = [(*row, "train") for row in train_rows] + [(*row, "test") for row in test_rows]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([(*Row._fields, "split"), *rows])
    return path


def write_tables(directory: Path) -> None:
    for name in SET_NAMES:
        train_rows, test_rows = split_rows(name, list_rows(directory, name), seed=0)
        write_table(directory / f"{name}_100.csv", train_rows[:100], test_rows)
        write_table(directory / f"{name}_4.csv", list({row.part: row for row in train_rows}.values())[:4], test_rows)


def find_mask(path: str) -> str:
    return str(Path(path.replace("training-images", "mask-images")).with_suffix(".png"))


def measure_run(table: Path, config: str, *options: str) -> dict:
    """Train in a process of its own, with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        command = [sys.executable, "-c", "from pipeline.cli import main; main()", "train", table, "--config", config]
        command += ["--run", run, "--set", "data.group_column=part", *options]
        os.environ["STAGEFIT_CACHE"] = str(Path(scratch, "cache"))
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"Training failed on {table}.")
        result = {"seconds": round(time.perf_counter() - start_time, 1), "peak_mb": usage.ru_maxrss // 1024}
        metrics = json.loads((run / "metrics.json").read_text())
        model = pipeline.load(run)
        root, samples = load_run_samples(model)
        test_samples = [sample for sample in samples if sample.split == "test"]
        mask_paths = {sample.path: find_mask(sample.path) for sample in test_samples}
        mask_paths = {path: mask for path, mask in mask_paths.items() if mask != path and (root / mask).exists()}
        result["maps"] = score_maps(model, root, test_samples, mask_paths)
        durations = []
        for sample in test_samples[:8]:
            start_time = time.perf_counter()
            model.predict(root / sample.path)
            durations.append(time.perf_counter() - start_time)
        result["one_photo_ms"] = round(1000 * float(np.median(durations)))
        result["detection_auc"] = compute_detection_auc(run)
    keys = ("roc_auc", "mean_class_accuracy", "specificity", "recall", "images")
    result |= {key: metrics["test"][key] for key in keys if key in metrics["test"]}
    return (
        result
        | {"cross_validation": metrics["cross_validation"] and metrics["cross_validation"]["roc_auc"]}
        | {"choices": metrics["choices"]}
    )


def compute_detection_auc(run: Path) -> float | None:
    """Return the ROC AUC of the normal class against all others."""
    from pipeline.analysis.scoring import compute_outputs
    from pipeline.tasks.metrics import compute_roc_auc

    model = pipeline.load(run)
    root, samples = load_run_samples(model)
    samples = [sample for sample in samples if sample.split == "test"]
    normal_class = "Free" if "Free" in model.classes else "good"
    outputs = compute_outputs(model, root, samples).astype(np.float64)
    defect_scores = np.delete(outputs, model.classes.index(normal_class), 1).sum(1)
    return compute_roc_auc(defect_scores, np.array([sample.label != normal_class for sample in samples]))


def measure_false_alarms(directory: Path, names: list[str], seed_count: int) -> None:
    """Train on normal images alone, and count the false alarms on other parts."""
    rates = []
    for name in names:
        for seed in range(1, seed_count + 1):
            train_rows, test_rows = split_rows(name, list_rows(directory, name), seed)
            table = write_table(directory / "normal.csv", train_rows[:100], [r for r in test_rows if r.label == "good"])
            with tempfile.TemporaryDirectory() as scratch:
                result = pipeline.train(table, Path(scratch, "run"), "anomaly", {"data.group_column": "part"})
            rates.append(1 - result.metrics["test"]["specificity"])
            print(f"{name}, seed {seed}: {rates[-1]:.1%} of {result.metrics['test']['images']}", flush=True)
    print(f"Mean {np.mean(rates):.1%}, for a stated {STATED_RATE:.0%}")


def measure_patch_head(directory: Path, options: list[str]) -> None:
    """A third of the tiles test. The second run keeps one image of five defective tiles, as one class."""
    rows = list_tiles(directory)
    parts = sorted({row.part for row in rows})
    random.Random(0).shuffle(parts)
    test_parts = set(parts[::3])
    train_rows = [row for row in rows if row.part not in test_parts]
    test_rows = [row for row in rows if row.part in test_parts]
    table = write_table(directory / "tiles_all.csv", train_rows, test_rows)
    print("all defects", json.dumps(measure_run(table, "fast", *options)), flush=True)
    defects = list({row.part: row for row in train_rows if row.label != "Free"}.values())
    train_rows = [row for row in train_rows if row.label == "Free"] + random.Random(0).sample(defects, 5)
    train_rows, test_rows = (
        [row if row.label == "Free" else row._replace(label="defect") for row in split]
        for split in (train_rows, test_rows)
    )
    table = write_table(directory / "tiles_five.csv", train_rows, test_rows)
    print("five defects", json.dumps(measure_run(table, "fast", *options)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["tables", "anomaly", "threshold", "patch"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--normal", type=int, nargs="+", default=[4, 100])
    parser.add_argument("--sets", nargs="+", default=SET_NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], dest="settings", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    options = [f"--set={setting}" for setting in arguments.settings]
    if arguments.command == "tables":
        write_tables(directory)
    elif arguments.command == "threshold":
        measure_false_alarms(directory, arguments.sets, arguments.seeds)
    elif arguments.command == "patch":
        measure_patch_head(directory, options)
    else:
        for count in arguments.normal:
            for name in arguments.sets:
                result = measure_run(directory / f"{name}_{count}.csv", "anomaly", *options)
                print(name, count, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
