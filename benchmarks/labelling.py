"""The targets of `stagefit label`.

    python benchmarks/labelling.py user TABLE [FIRST_SEED [SCORED_SPLIT]]
    python benchmarks/labelling.py start DIRECTORY
    python benchmarks/labelling.py latency [IMAGE_COUNT]

user: a simulated user labels training images of TABLE (path,label,split) from nothing, over five seeds. A spot check
costs one decision. A batch costs one, plus one for each image that is not of its commonest class. The model is scored
on SCORED_SPLIT, by default test. The page's interval is compared with the accuracy on all the images being labelled.

start: the time until a browser can label the first of 1,000 images from DIRECTORY, with an empty cache.

latency: the times from a key press to the decision on screen, and to the updated suggestions. The 5,000 images of 50
classes are generated, half are labelled, and the backbone is `fast`'s at 28 px, whose features are as wide as usual.
"""

import csv
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from threadpoolctl import threadpool_limits

from pipeline.config.loading import build_config, parse_overrides
from pipeline.data.manifest import Sample
from pipeline.data.readers.walk import list_images
from pipeline.services.labelling.batches import rank_images, select_next_batch, select_reserved_indices
from pipeline.services.labelling.embedding import Embedding
from pipeline.services.labelling.extraction import stream_embeddings
from pipeline.services.labelling.learner import LiveModel, estimate_accuracy, fit_live_model
from pipeline.services.labelling.project import Project, SessionSettings

RANDOM_LABEL_COUNT = 200
DECISION_COUNT = 100
SEED_COUNT = 5
CLASS_COUNT = 50
MEASURE_DECISION_SCRIPT = """async () => {
  const revision = app.status.revision;
  const start = performance.now();
  document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "a", bubbles: true}));
  while (app.status.revision === revision) await new Promise(requestAnimationFrame);
  const shown = performance.now() - start;
  while (state.isBusy || app.status.modelRevision <= revision) await new Promise(requestAnimationFrame);
  return [shown, performance.now() - start];
}"""


def simulate_user(embedding: Embedding, labels: list[str], pool_size: int) -> tuple[LiveModel, set[int], int]:
    """Return the model, the spot checks and the decision count, after the last batch that the budget allows."""
    reserved_indices = set(select_reserved_indices(list(range(pool_size))))
    given_labels: dict[int, str] = {}
    decision_count = 0
    while True:
        ranking = rank_images(embedding, given_labels, "single")
        check_indices = reserved_indices & given_labels.keys()
        undecided_indices = [index for index in range(pool_size) if index not in given_labels]
        batch = select_next_batch(ranking, undecided_indices, reserved_indices, len(check_indices))
        class_counts = Counter(labels[index] for index in batch.indices)
        cost = len(batch.indices) if batch.is_check else 1 + len(batch.indices) - max(class_counts.values())
        if decision_count + cost > DECISION_COUNT:
            assert ranking.model
            return ranking.model, check_indices, decision_count
        decision_count += cost
        given_labels |= {index: labels[index] for index in batch.indices}


def measure_user(table: str, first_seed: str = "0", scored_split: str = "test") -> None:
    with Path(table).open() as file:
        rows = list(csv.DictReader(file))
    pool_rows = [row for row in rows if row["split"] == "train"]
    pool_size = len(pool_rows)
    rows = [pool_rows[index] for index in np.random.default_rng(0).permutation(pool_size)] + [
        row for row in rows if row["split"] == scored_split
    ]
    config = build_config(parse_overrides("fast", None))
    samples = [Sample(row["path"], "") for row in rows]
    project = Project(Path(), SessionSettings(), config, "single", Path(table).parent, samples, {}, "")
    *_, (_, _, _, full_embedding) = stream_embeddings(project)
    assert full_embedding
    results = []
    for seed in range(int(first_seed), int(first_seed) + SEED_COUNT):
        order = np.r_[np.random.default_rng(seed).permutation(pool_size), pool_size : len(rows)]
        point_sets, typicalities, group_ids = full_embedding
        embedding = Embedding([points[order] for points in point_sets], typicalities[order], group_ids[order])
        labels = [rows[index]["label"] for index in order]
        # The app's first batches depend on no seed, so each seed labels its own four fifths of the pool.
        seed_pool_size = pool_size * 4 // 5
        random_model = fit_live_model(embedding, dict(enumerate(labels[:RANDOM_LABEL_COUNT])), "single")
        model, check_indices, decision_count = simulate_user(embedding, labels, seed_pool_size)
        estimate = estimate_accuracy(model, check_indices, embedding.group_ids)
        assert random_model and estimate
        is_correct = np.array(model.suggestions) == labels
        random_accuracy = (np.array(random_model.suggestions) == labels)[pool_size:].mean()
        pool_accuracy = is_correct[:seed_pool_size].mean()
        results.append([random_accuracy, is_correct[pool_size:].mean()])
        print(
            f"seed {seed}: {RANDOM_LABEL_COUNT} random labels {random_accuracy:.1%}; {decision_count} decisions "
            f"({len(model.labels)} labels) {results[-1][1]:.1%}; interval {estimate.low:.0%} to {estimate.high:.0%} "
            f"from {estimate.image_count} {'holds' if estimate.low <= pool_accuracy <= estimate.high else 'MISSES'} "
            f"{pool_accuracy:.1%}"
        )
    random_mean, app_mean = np.mean(results, 0)
    standard_error = np.diff(results).std(ddof=1) / SEED_COUNT**0.5
    print(f"mean: random {random_mean:.1%}, app {app_mean:.1%}; standard error of the difference {standard_error:.1%}")


@contextmanager
def open_app(directory: Path, *options: str) -> Iterator[tuple[Page, float]]:
    """Yield the page once it has an image to label, and the seconds since the command began."""
    command = [sys.executable, "-c", "from pipeline.cli import main; main()", "label", directory / "images"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start_time = time.monotonic()
        with subprocess.Popen(
            [*command, "--run", directory / "run", *options],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"STAGEFIT_CACHE": str(directory / "cache")},
        ) as process:
            assert process.stdout
            try:
                page.goto(process.stdout.readline().strip())
                page.locator("[aria-current] img").first.evaluate("image => image.decode()")
                yield page, time.monotonic() - start_time
            finally:
                process.terminate()


def measure_start(source: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "images").mkdir()
        for index, path in enumerate(itertools.islice(list_images(Path(source)), 1000)):
            shutil.copy(Path(source, path), directory / "images" / f"{index}{Path(path).suffix}")
        with open_app(directory) as (page, seconds):
            print(f"The first image can be labelled after {seconds:.1f} s: {page.inner_text('#progress')}.")


def measure_latency(image_count: str = "5000") -> None:
    rng = np.random.default_rng(0)
    prototypes = rng.integers(0, 200, (CLASS_COUNT, 4, 4, 3))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index in range(int(image_count)):
            pixels = prototypes[index % CLASS_COUNT] + rng.integers(0, 56, (4, 4, 3))
            subdirectory = f"class {index % CLASS_COUNT}" if index < int(image_count) // 2 else ""
            path = directory / "images" / subdirectory / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).resize((224, 224)).save(path)
        with open_app(directory, "--set", "data.size=28") as (page, _):
            page.wait_for_selector("#extraction", state="hidden", timeout=600_000)
            page.evaluate("loadQueue()")
            timings = []
            while len(timings) < 20:
                if page.locator("#accept").is_disabled():  # a spot check
                    page.evaluate("decide(() => 'class 0')")
                    continue
                page.wait_for_timeout(500)
                timings.append(page.evaluate(MEASURE_DECISION_SCRIPT))
            for title, values in zip(("On screen", "Suggestions updated"), zip(*timings)):
                print(f"{title}: median {statistics.median(values):.0f} ms, maximum {max(values):.0f} ms")


with threadpool_limits(1, "blas"):
    {"user": measure_user, "start": measure_start, "latency": measure_latency}[sys.argv[1]](*sys.argv[2:])
