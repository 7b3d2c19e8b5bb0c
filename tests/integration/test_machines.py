import json
import os
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny

import pipeline
from pipeline import UserError
from pipeline.common.parallel import CPU_COUNT, read_cpu_quota
from pipeline.config.loading import parse_yaml
from pipeline.graph import hardware
from pipeline.graph.hardware import describe_device, list_gpus
from pipeline.models.keras.global_state import isolate_keras_state
from pipeline.services.cache import clear_cache
from pipeline.services.export import export_model


@pytest.mark.parametrize(
    ("cgroups", "files", "expected_count"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/not/mounted/here", {"cpu.max": "20000 100000"}, 1),
        ("4:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_quota_limits_cpu_count(cgroups, files, expected_count, tmp_path):
    for name, text in {"proc/self/cgroup": cgroups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cpu_quota(tmp_path) == expected_count


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
        "notes: &itself [*itself]",
        "[" * 5000,
    ],
    ids=["lists", "merges", "cycle", "depth"],
)
def test_unbounded_yaml_expansion_raises(text):
    with pytest.raises(UserError, match="no config needs"):
        parse_yaml(text, "config.yaml")


def test_ordinary_aliases_work():
    parsed = parse_yaml("stage2: &s {epochs: 3, power: 2}\nstage3: {<<: *s, epochs: 1}", "config.yaml")
    assert parsed["stage3"] == {"epochs": "1", "power": "2"}


def test_describe_device_explains_unused_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "list_gpus", list_gpus.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert describe_device().startswith(f"Using the CPU ({CPU_COUNT} core")
    assert "because" not in describe_device()
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "because CUDA_VISIBLE_DEVICES hides it" in describe_device()


def test_a_driver_without_nvidia_smi_is_enough_to_ask_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "list_gpus", list_gpus.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("pipeline.graph.backends.tensorflow.list_gpu_names", lambda: ["Orin"])
    monkeypatch.setattr(hardware, "ctypes", SimpleNamespace(CDLL=lambda name: None))
    assert describe_device() == "Using the GPU (Orin)."


def draw_random_values():
    return random.random(), np.random.random(), float(tf.random.uniform(())), float(keras.random.uniform(()))


def test_training_is_isolated_from_global_keras_state(data_directory, finished_run, tmp_path):
    with isolate_keras_state():
        keras.utils.set_random_seed(5)
        expected = draw_random_values()
        keras.utils.set_random_seed(5)
        keras.config.set_dtype_policy("mixed_bfloat16")
        keras.config.set_floatx("float64")
        keras.config.set_image_data_format("channels_first")
        run = pipeline.train(data_directory, tmp_path / "run", overrides=tiny.TINY_SETTINGS, stage=1).run
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
        assert (keras.config.floatx(), keras.config.image_data_format()) == ("float64", "channels_first")
        keras.config.set_floatx("float32")
        assert draw_random_values() == expected
    assert tiny.are_weights_equal(
        tiny.read_weights(run / "stage1.hdf5"), tiny.read_weights(finished_run / "stage1.hdf5")
    )


def test_unsupported_keras_backend_raises(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "keras")
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    (tmp_path / "keras.json").write_text(json.dumps({"backend": "jax"}))
    with pytest.raises(UserError, match="back end is jax"), isolate_keras_state():
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="finds open files in /proc")
def test_no_file_is_replaced_or_deleted_while_it_is_open(data_directory, tmp_path, monkeypatch):
    """Windows forbids that. Lock files are exempt: their library removes them only where the OS allows it."""
    changed_names = set()
    changed_while_open = set()
    is_recording = True

    def record_file_event(event, arguments):
        if is_recording and event in ("os.rename", "os.remove", "shutil.rmtree"):
            open_paths = [Path(os.path.realpath(link)) for link in Path("/proc/self/fd").iterdir()]
            for path in map(Path, map(os.path.realpath, arguments[: 2 if event == "os.rename" else 1])):
                changed_names.add(path.name)
                if not path.name.endswith((".lock", ".claim")):
                    changed_while_open.update(open_path for open_path in open_paths if open_path.is_relative_to(path))

    sys.addaudithook(record_file_event)
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "cache"))
    try:
        archive = shutil.make_archive(tmp_path / "images", "zip", data_directory)
        overrides = {"stage1.epochs": 1, "stage2.epochs": 0, "stage3.epochs": 0}
        run = tiny.train_run(archive, tmp_path / "run", overrides, evaluate=True).run
        tiny.train_run(None, run, {"stage1.learning_rate": 0.01}, base={}, redo=1)
        tiny.train_run(None, run, base={}, resume=run / "set_aside/1/last.hdf5")
        for format_name, name in (("litert", "model.tflite"), ("keras", "model.keras"), ("savedmodel", "saved")):
            export_model(run, format_name, False, tmp_path / name, None)
        clear_cache()
    finally:
        is_recording = False
    assert {"last.hdf5", "best.hdf5", "saved", "rows.sqlite"} <= changed_names
    assert not changed_while_open
