"""Kill a run with SIGKILL at random moments, a third of them during a save, and compare it with an uninterrupted one.

python benchmarks/kill.py DATA [options of stagefit train]
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pipeline.models.hdf5 import open_hdf5, read_weights_group
from pipeline.runs.directory import RunDirectory

KILL_COUNT = 20


def start_training(run: Path) -> subprocess.Popen[str]:
    command = [Path(sys.executable).with_name("stagefit"), "train", *sys.argv[1:], "--run", run]
    environment = os.environ | {"STAGEFIT_CACHE": f"{run}-cache"}
    return subprocess.Popen(
        [*command, "--set", "speed.save_seconds=1"], env=environment, stderr=subprocess.PIPE, text=True
    )


def train_to_completion(run: Path) -> None:
    process = start_training(run)
    stderr = process.communicate()[1]
    if process.returncode:
        sys.exit(stderr)


def start_and_kill(run: Path, generator: random.Random, during_save: bool, max_delay_seconds: float) -> None:
    start_time = time.time()
    process = start_training(run)
    assert process.stderr
    if during_save or generator.random() < 0.8:  # otherwise it is killed during startup
        next((line for line in process.stderr if line.startswith("Stage")), None)
    time.sleep(generator.uniform(0, max_delay_seconds))

    def is_saving() -> bool:
        try:
            return any(file.stat().st_mtime > start_time for file in run.glob("*.hdf5.partial"))
        except FileNotFoundError:
            return False

    while during_save and not is_saving() and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    if process.wait() != -9:
        sys.exit("The run ended before every kill was made. Give it more epochs.")
    checkpoint = RunDirectory(run).read_checkpoint(with_weights=False)
    position = "nothing"
    if checkpoint:
        stage_index = checkpoint.state.latest_stage
        position = f"stage {stage_index}, step {checkpoint.state.stages[stage_index].step}"
    timing = ", during a save" if is_saving() else ""
    print(f"Killed after {time.time() - start_time:.1f} s{timing}; saved: {position}", flush=True)


def read_run_contents(run: Path) -> dict[str, object]:
    with (run / "log.csv").open() as file:
        contents: dict[str, object] = {"log.csv": [row[:-1] for row in csv.reader(file)]}
    for path in sorted(run.glob("*.hdf5")):
        with open_hdf5(path) as file:
            contents[path.name] = [
                array.tobytes() for arrays in read_weights_group(file["model_weights"]).values() for array in arrays
            ]
    return contents


def main() -> None:
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        reference_run = Path(directory, "reference")
        killed_run = Path(directory, "killed")
        train_to_completion(reference_run)
        training_seconds = sum(row.seconds for row in RunDirectory(reference_run).read_trained_checkpoint().state.log)
        for kill_index in range(KILL_COUNT):
            start_and_kill(killed_run, generator, kill_index % 3 == 1, 2.5 + 2 * training_seconds / KILL_COUNT)
        train_to_completion(killed_run)
        expected = read_run_contents(reference_run)
        contents = read_run_contents(killed_run)
    if differing_names := [name for name in expected | contents if expected.get(name) != contents.get(name)]:
        sys.exit(f"Different: {', '.join(differing_names)}")
    print(f"After {KILL_COUNT} kills these are identical: {', '.join(expected)}")


if __name__ == "__main__":
    main()
