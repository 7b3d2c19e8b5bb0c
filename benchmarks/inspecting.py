"""Processor seconds that `stagefit inspect` takes on many tiny images, with an empty cache and then a full one.

python benchmarks/inspecting.py DIRECTORY 100000 [--classes 5000] [--table]

The images are written to DIRECTORY if it does not exist. Set PYTHONPATH to time another version.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

parser = argparse.ArgumentParser()
parser.add_argument("directory", type=Path)
parser.add_argument("images", type=int)
parser.add_argument("--classes", type=int, default=100)
parser.add_argument("--table", action="store_true", help="also time a table that gives only the files' names")
args = parser.parse_args()

directory = args.directory.absolute()
if not directory.exists():
    generator = np.random.default_rng(0)
    lines = ["id,label"]
    for index in range(args.images):
        label = f"class{index % args.classes}"
        (directory / "images" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8)).save(directory / f"images/{label}/{index}.png")
        lines.append(f"{index},{label}")
    (directory / "labels.csv").write_text("\n".join(lines))

with tempfile.TemporaryDirectory() as temporary_directory:
    runs = [("directories, empty cache", "images"), ("directories", "images")]
    if args.table:
        runs.append(("table", "labels.csv"))
    for title, source in runs:
        start_seconds = sum(os.times()[2:4])
        command = [sys.executable, "-c", "from pipeline.cli import main; main()", "inspect", str(directory / source)]
        subprocess.run(
            command,
            check=True,
            capture_output=True,
            cwd=temporary_directory,
            env=os.environ | {"STAGEFIT_CACHE": temporary_directory},
        )
        print(f"{title}: {sum(os.times()[2:4]) - start_seconds:.1f} s")
