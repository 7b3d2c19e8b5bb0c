import json
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import tiny

LONG_RUN_SETTINGS = {"speed.save_seconds": 0, "stage2.epochs": 12, "stage3.epochs": 0}


def start_workers(data, output_directory, changes):
    """Start two workers on loopback, each with its own cache and run directory."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    return [
        subprocess.Popen(
            [
                *tiny.COMMAND,
                "train",
                data,
                "--run",
                output_directory / f"run{index}",
                *tiny.format_set_options(changes),
            ],
            env=os.environ
            | {"STAGEFIT_CACHE": str(output_directory / f"cache{index}"), "no_proxy": "127.0.0.1"}
            | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})},
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]


def wait_for_workers(workers):
    try:
        stderr_texts = [worker.communicate(timeout=150)[1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    return [worker.returncode for worker in workers], stderr_texts


def count_cached_rows(cache):
    """Count the rows at the first split index, which have 512 bytes. The training views are the largest bucket."""
    counts = []
    for file in cache.glob("buckets/*/rows.sqlite"):
        with closing(sqlite3.connect(file)) as rows:
            counts += rows.execute("SELECT count(*) FROM rows WHERE length(row) = 512").fetchone()
    return max(counts)


def test_two_workers_shard_the_frozen_layers_and_resume_after_one_is_lost(data_directory, tmp_path):
    statuses, stderr_texts = wait_for_workers(start_workers(data_directory, tmp_path / "whole", LONG_RUN_SETTINGS))
    assert statuses == [0, 0], stderr_texts
    # 28 images in 2 views, shared; then the chief completes one view for the out-of-distribution statistics.
    assert [count_cached_rows(tmp_path / f"whole/cache{index}") for index in range(2)] == [28 + 14, 28]
    assert not (tmp_path / "whole/run1").exists()
    assert float(tiny.read_log(tmp_path / "whole/run0")[-1]["val_accuracy"]) > 0.8

    workers = start_workers(data_directory, tmp_path / "broken", LONG_RUN_SETTINGS)
    next(line for line in workers[0].stderr if "epoch 2/12" in line)
    workers[1].kill()
    statuses, stderr_texts = wait_for_workers(workers)
    assert (statuses, "A worker was lost" in stderr_texts[0]) == ([2, -9], True)
    assert wait_for_workers(start_workers(data_directory, tmp_path / "broken", LONG_RUN_SETTINGS))[0] == [0, 0]
    assert tiny.read_log(tmp_path / "broken/run0") == tiny.read_log(tmp_path / "whole/run0")


def test_two_devices_in_one_process_train_as_one(data_directory, tmp_path):
    """Two logical CPUs substitute for two GPUs."""
    code = (
        "import pipeline, tensorflow as tf; from pipeline.cli import main\n"
        "cpu, device = tf.config.list_physical_devices('CPU')[0], tf.config.LogicalDeviceConfiguration()\n"
        "tf.config.set_logical_device_configuration(cpu, [device, device]); main()"
    )
    changes = {"model.dropout": 0, "stage3.epochs": 0}
    process = tiny.run_stagefit(
        "train",
        data_directory,
        "--run",
        tmp_path / "two",
        *tiny.format_set_options(changes),
        command=[sys.executable, "-c", code],
    )
    assert process.returncode == 0, process.stderr
    single_device_loss, two_device_loss = (
        tiny.read_log(run)[-1]["val_loss"]
        for run in (tiny.train_run(data_directory, tmp_path / "one", changes).run, tmp_path / "two")
    )
    assert abs(float(single_device_loss) - float(two_device_loss)) < 1e-4


def test_an_overflow_on_one_device_skips_the_step_on_all():
    code = """
import keras, tensorflow as tf
from pipeline.training.gradient.optimizers import FusedSGD, SynchronizedLossScaleOptimizer
cpu, device = tf.config.list_physical_devices("CPU")[0], tf.config.LogicalDeviceConfiguration()
tf.config.set_logical_device_configuration(cpu, [device, device])
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    weight = keras.Variable([10.0])
    optimizer = SynchronizedLossScaleOptimizer(FusedSGD(1.0, momentum=0.5), initial_scale=8.0)
    optimizer.build([weight])
step = tf.function(lambda values: strategy.run(lambda gradient: optimizer.apply([gradient], [weight]), (values,)))
for gradients in ([4, "inf"], ["inf", 4], [2, 4]):
    step(strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant([float(gradients[context.replica_id_in_sync_group])])))
    print(*(float(x[0]) for x in weight.value.values), *(float(x) for x in optimizer.dynamic_scale.value.values))
"""
    process = tiny.run_stagefit(command=[sys.executable, "-c", code])
    assert process.stdout.splitlines() == ["10.0 10.0 4.0 4.0", "10.0 10.0 2.0 2.0", "7.0 7.0 2.0 2.0"], process.stderr
