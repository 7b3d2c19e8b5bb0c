"""Measures `stagefit serve` on loopback, and one image against bulk prediction. Memory is read from Linux's /proc.

python benchmarks/serving.py MODEL IMAGE_DIRECTORY --seconds 60
"""

import argparse
import http.client
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pipeline
from pipeline.inference.predictor import expand_image_paths

CLIENT_COUNT = 16
MEMORY_SAMPLE_COUNT = 4
WARM_UP_SECONDS = 3


@contextmanager
def start_server(model_path: Path) -> Iterator[tuple[str, int]]:
    """Yield the address and the process id of a server that is ready."""
    command = [sys.executable, "-c", "from pipeline.cli import main; main()", "serve", str(model_path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            if not url:
                sys.exit("The server did not start.")
            yield url.removeprefix("http://"), process.pid
        finally:
            process.terminate()


def post_image(connection: http.client.HTTPConnection, content: bytes) -> int:
    """Return the response's status code."""
    connection.request("POST", "/predict", content)
    response = connection.getresponse()
    response.read()
    return response.status


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def read_resident_megabytes(process_id: int) -> float:
    return int(Path(f"/proc/{process_id}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def run_load(address: str, process_id: int, images: list[bytes], seconds: float) -> str:
    """Return the throughput, the error count and the server's memory under `CLIENT_COUNT` clients."""
    start_time = time.perf_counter()
    shared_images = itertools.cycle(images)

    def run_client() -> list[int]:
        status_codes = []
        with closing(http.client.HTTPConnection(address)) as connection:
            while time.perf_counter() - start_time < seconds:
                status_codes.append(post_image(connection, next(shared_images)))
        return status_codes

    memory_samples = []
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        clients = [executor.submit(run_client) for _ in range(CLIENT_COUNT)]
        for _ in range(MEMORY_SAMPLE_COUNT):
            time.sleep(seconds / MEMORY_SAMPLE_COUNT)
            memory_samples.append(f"{read_resident_megabytes(process_id):.0f}")
        status_codes = [status_code for client in clients for status_code in client.result()]
    success_count = status_codes.count(200)
    rate = success_count / (time.perf_counter() - start_time)
    return f"{rate:.1f} images/s, {len(status_codes) - success_count} errors, memory {', '.join(memory_samples)} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="the duration of the load")
    parser.add_argument("--images", type=int, default=160, help="the number of images to use")
    arguments = parser.parse_args()
    paths = list(itertools.islice(expand_image_paths([arguments.image_directory]), arguments.images))
    images = [path.read_bytes() for path in paths]

    predictor = pipeline.load(arguments.model)
    predictor.predict(images[:32])
    predictor.predict(images[0])
    bulk_seconds = measure_seconds(predictor.predict, paths) / len(paths)
    single_times = [measure_seconds(predictor.predict, content) for content in images]
    single_seconds = statistics.mean(single_times)
    print(f"Bulk: {1000 * bulk_seconds:.1f} ms an image, {1 / bulk_seconds:.1f} images/s")
    print(f"One image, warm: {1000 * single_seconds:.1f} ms, {single_seconds / bulk_seconds:.2f} times bulk")

    start_time = time.perf_counter()
    with start_server(arguments.model) as (address, process_id):
        print(f"Ready after {time.perf_counter() - start_time:.2f} s")
        with closing(http.client.HTTPConnection(address)) as connection:
            request_times = [measure_seconds(post_image, connection, content) for content in images]
        overhead = statistics.median(served - own for served, own in zip(request_times, single_times))
        print(f"One client: {1000 * statistics.mean(request_times):.1f} ms, {1000 * overhead:+.1f} ms (median)")
        run_load(address, process_id, images, min(WARM_UP_SECONDS, arguments.seconds))
        print(f"{CLIENT_COUNT} clients: {run_load(address, process_id, images, arguments.seconds)}")


if __name__ == "__main__":
    main()
