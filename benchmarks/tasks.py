"""Measure several labels, numbers, an operating point and unfamiliar images on the data of docs/benchmarks.md.

Every figure is computed again by scikit-learn from the run's predictions.csv, and must agree.
"""

import argparse
import csv
import json
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import metrics

import pipeline
from pipeline.data.spreadsheet import format_csv, parse_csv
from pipeline.inference.ood import predict_familiar

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "coffee_leaves": ("coffee_leaves.csv", {}),
    "coffee_severity": ("coffee_severity.csv", {"task": "number"}),
    "solar_probability": ("solar_probability.csv", {}),
    "solar_recall": ("solar.csv", {"predict.recall": {"defective": 0.9}}),
}
IMAGE_COUNT_BY_SPLIT = {"train": 600, "val": 150, "test": 300}
IMAGE_COUNT_BY_OOD_DATASET = {"cars50": 150, "coffee_leaves": 150}


def compute_reference_metrics(run: Path, test_scores: dict[str, Any]) -> dict[str, float]:
    rows = parse_csv((run / "predictions.csv").read_text())
    labels, predicted = ([row[key] for row in rows] for key in ("label", "predicted"))
    if test_scores["task"] == "number":
        return {"mean_absolute_error": metrics.mean_absolute_error(*np.array([labels, predicted], float))}
    names = [row["class"] for row in test_scores["per_class"]]
    indicators = [[name in label.split("|") for name in names] for label in labels]
    if test_scores["task"] == "multi":
        scores = [[float(row[f"probability_{name}"]) for name in names] for row in rows]
        return {"mean_average_precision": metrics.average_precision_score(indicators, scores)}
    first_class_probabilities = [
        float(row["probability" if row["predicted"] == names[0] else "second_probability"]) for row in rows
    ]
    return {"roc_auc": metrics.roc_auc_score([row[0] for row in indicators], first_class_probabilities)}


def measure_task(name: str, args: argparse.Namespace) -> dict[str, Any]:
    table, overrides = CASES[name]
    start_time = time.process_time()
    result = pipeline.train(args.data / table, args.work / f"{name}_{args.config}", args.config, overrides)
    seconds = time.process_time() - start_time
    test_scores = result.metrics["test"]
    reference_metrics = compute_reference_metrics(result.run, test_scores)
    for key, value in reference_metrics.items():
        np.testing.assert_allclose(test_scores[key], value, atol=1e-4, err_msg=key)
    counts = [
        {key: tradeoff[key] for key in ("found", "missed", "false_alarms")}
        for tradeoff in test_scores.get("tradeoffs", [])
    ]
    details = {"interval": test_scores["interval"], "trivial": test_scores["trivial"]["value"], "tradeoffs": counts}
    return {test_scores["metric"]: test_scores["value"]} | reference_metrics | details | {"cpu_seconds": round(seconds)}


def measure_ood_detection(args: argparse.Namespace) -> dict[str, Any]:
    """A model of a seeded part of food10, on its own test images and on seeded samples of other sets."""
    with (args.data / "food10.csv").open() as file:
        rows = list(csv.DictReader(file))
    generator = random.Random(0)
    rows_by_split = {
        split: generator.sample([row for row in rows if row["split"] == split], count)
        for split, count in IMAGE_COUNT_BY_SPLIT.items()
    }
    table = args.work / "food10_part.csv"
    table.write_text(
        format_csv(list(rows[0]), (row.values() for split_rows in rows_by_split.values() for row in split_rows))
    )
    overrides = {"data.image_folder": str(args.data)}
    model = pipeline.load(pipeline.train(table, args.work / f"food10_part_{args.config}", args.config, overrides).run)
    images = {"food10": [args.data / row["path"] for row in rows_by_split["test"]]}
    images |= {
        name: generator.sample(sorted((args.data / name).glob("*.jpg")), count)
        for name, count in IMAGE_COUNT_BY_OOD_DATASET.items()
    }
    start_time = time.process_time()
    results = {
        name: [result for _, result in model.stream_results(paths, model.load_pixels)] for name, paths in images.items()
    }
    predict_seconds = time.process_time() - start_time
    start_time = time.process_time()
    for result in (result for dataset_results in results.values() for result in dataset_results):
        predict_familiar(model.artifact.ood_statistics, result.features[None])
    time_fraction = (time.process_time() - start_time) / predict_seconds
    flagged = {
        name: float(np.mean([result.familiar is False for result in dataset_results]))
        for name, dataset_results in results.items()
    }
    return {"flagged": flagged, "share_of_predict_time": time_fraction}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}, familiar")
    parser.add_argument("--config", default="fast")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_intermixed_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.cases or [*CASES, "familiar"]:
        print(
            name,
            json.dumps(measure_ood_detection(args) if name == "familiar" else measure_task(name, args)),
            flush=True,
        )


if __name__ == "__main__":
    main()
