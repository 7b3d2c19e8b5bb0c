"""Run a stagefit command as two workers on loopback, and report how much each wrote to its own cache.

STAGEFIT_CACHE=DIR python benchmarks/workers.py train DATA --run RUN [options]
"""

import json
import os
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

with socket.create_server(("127.0.0.1", 0)) as first_socket, socket.create_server(("127.0.0.1", 0)) as second_socket:
    cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first_socket, second_socket)]}
cache_directories = [Path(os.environ["STAGEFIT_CACHE"], f"worker{index}") for index in range(2)]
workers = [
    subprocess.Popen(
        [Path(sys.executable).with_name("stagefit"), *sys.argv[1:]],
        env=os.environ
        | {"STAGEFIT_CACHE": str(cache_directory), "no_proxy": "127.0.0.1"}
        | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})},
    )
    for index, cache_directory in enumerate(cache_directories)
]
exit_statuses = [worker.wait() for worker in workers]
for cache_directory in cache_directories:
    for database_path in cache_directory.glob("buckets/*/rows.sqlite"):
        for row_count, row_bytes in sqlite3.connect(database_path).execute(
            "SELECT count(*), max(length(row)) FROM rows"
        ):
            print(f"{cache_directory.name}: {row_count:,} rows of {row_bytes:,} bytes")
sys.exit(any(exit_statuses))
