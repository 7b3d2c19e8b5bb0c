"""One round of review: give 50 of a run's training images another label, and retrain as the review page says.

python benchmarks/corrections_round.py RUN NEW
"""

import csv
import os
import random
import sys
from pathlib import Path

source_run, new_run = map(Path, sys.argv[1:])
with (source_run / "split.csv").open(encoding="utf-8-sig") as file:
    rows = [row for row in csv.DictReader(file) if row["split"] == "train"]
generator = random.Random(0)
classes = {row["label"] for row in rows}
table_path = new_run.with_suffix(".csv")
with table_path.open("w", newline="") as file:
    corrections = [
        (row["path"], generator.choice(sorted(classes - {row["label"]}))) for row in generator.sample(rows, 50)
    ]
    csv.writer(file).writerows([("path", "label"), *corrections])
command = Path(sys.executable).with_name("stagefit")
os.execv(command, [command, "train", "--from", source_run, "--run", new_run, "--set", f"data.corrections={table_path}"])
