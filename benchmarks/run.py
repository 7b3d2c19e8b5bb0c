"""Time stagefit and its peers as whole processes, one after the other, and record them by processor."""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from cases import CASES

BENCHMARK_DIRECTORY = Path(__file__).parent.resolve()


def describe_processor() -> str:
    """Times from different processors are kept apart, so that no ratio mixes them."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu_info = {key.strip(): value.strip() for key, _, value in lines}
    return f"{cpu_info.get('model name')}, family {cpu_info.get('cpu family')}, model {cpu_info.get('model')}"


def read_resident_gb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e9


def measure_case(name: str, args: argparse.Namespace) -> dict[str, Any]:
    case = CASES[name]
    directory = args.work.resolve() / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    placeholders = {"data": args.data.resolve(), "work": directory.parent, "out": directory / "out"}
    program, *arguments = (argument.format(**placeholders) for argument in shlex.split(case.command))
    programs = {"stagefit": Path(sys.executable).with_name("stagefit"), "python": sys.executable, "torch": args.torch}
    environment = os.environ | {"STAGEFIT_CACHE": str(directory.parent / (case.depends_on or name) / "cache")}
    with (directory / "stdout").open("w") as stdout_file, (directory / "stderr").open("w") as stderr_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [programs[program], *arguments],
            stdout=stdout_file,
            stderr=subprocess.PIPE,
            text=True,
            cwd=BENCHMARK_DIRECTORY,
            env=environment,
        )
        assert process.stderr
        for line in process.stderr:
            memory = f"  {read_resident_gb(process.pid):.2f} GB" if line.startswith("  epoch") else ""
            print(line.rstrip() + memory, file=stderr_file, flush=True)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        sys.exit(f"{name} failed: see {directory / 'stderr'}")
    scores = []
    if " train " in case.command:
        scores = [path.read_text() for path in (directory / "out").glob("metrics.json")]
    elif "peers/" in case.command:
        scores = (directory / "stdout").read_text().splitlines()[-1:]
    accuracy = json.loads(scores[0])["test_accuracy"] if scores else None
    return {"seconds": round(seconds, 1), "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2), "accuracy": accuracy}


def format_results_table(results: dict[str, list[dict[str, Any]]]) -> str:
    seconds = {name: [run["seconds"] for run in runs] for name, runs in results.items()}
    lines = ["| Case | Seconds | Runs (range) | Peak GB | Test accuracy | Speed against the peer |", "|---" * 6 + "|"]
    for name, case in CASES.items():
        if runs := results.get(name):
            median_seconds = statistics.median(seconds[name])
            accuracy = runs[0]["accuracy"]
            cells = [
                name,
                f"{median_seconds:,.1f}",
                f"{len(runs)} ({min(seconds[name])} to {max(seconds[name])})" if len(runs) > 1 else "1",
                f"{max(run['peak_gb'] for run in runs):.1f}",
                "" if accuracy is None else f"{accuracy:.1%}",
                f"{statistics.median(seconds[case.peer]) / median_seconds:.2f}x {case.peer.split('-')[0]}"
                if case.peer in results
                else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of data sets that docs/benchmarks.md describes")
    parser.add_argument("cases", nargs="*", help="names from cases.py; by default all, which takes hours")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--torch", default=BENCHMARK_DIRECTORY.parent / ".venv-peers/bin/python", help="a Python that has the peers"
    )
    parser.add_argument("--work", type=Path, default=BENCHMARK_DIRECTORY.parent / "runs/benchmarks")
    args = parser.parse_intermixed_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    results_path = args.work / "results.json"
    new_results: dict[str, list[dict[str, Any]]] = {}
    for name in list(args.cases or CASES) * args.repeats:
        new_results.setdefault(name, []).append(measure_case(name, args))
        print(name, new_results[name][-1], flush=True)
        results = json.loads(results_path.read_text()) if results_path.exists() else {}
        results.setdefault(describe_processor(), {}).update(new_results)
        results_path.write_text(json.dumps(results, indent=1) + "\n")
    print(format_results_table(results[describe_processor()]))


if __name__ == "__main__":
    main()
