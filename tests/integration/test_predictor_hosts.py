"""The predictor in the processes that host it: forked, unpickled, and without the packages that training needs."""

import json
import os
import pickle
import re
import subprocess
import sys
from importlib.metadata import packages_distributions

import numpy as np
import pytest
import tiny
from serving import create_run, encode_image, start_server

import pipeline
from pipeline.common.installation import TRAINING_MODULES
from pipeline.graph.runner import GraphRunner

IMAGES = [tiny.generate_image(index % 3, index) for index in range(40)]
# The minimum work per thread is lowered so that the tiny model gets worker threads, as real models do.
PREDICT_AFTER_FORK = """
import os, signal, sys
import numpy as np
import pipeline
from pipeline.graph import runner

runner._MIN_MACS_PER_THREAD = 1
model = pipeline.load(sys.argv[1])
images = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)
compute_outputs = lambda: np.concatenate([model.outputs(images), model.outputs(images[0])])
expected = compute_outputs()
if os.fork() == 0:
    signal.alarm(60)
    sys.exit(not np.array_equal(compute_outputs(), expected))
assert os.wait()[1] == 0
assert np.array_equal(compute_outputs(), expected)
"""
HIDE_TRAINING_PACKAGES = f"""
import importlib.metadata, shutil, sys

sys.modules.update(dict.fromkeys({sorted(TRAINING_MODULES)}))
shutil.which = lambda name: name  # as on a machine with nvidia-smi
find_distribution = importlib.metadata.Distribution.from_name

def find_visible_distribution(name):
    if name.startswith(("tensorflow", "keras", "scikit", "matplotlib", "pyarrow", "scipy", "opencv")):
        raise importlib.metadata.PackageNotFoundError(name)
    return find_distribution(name)

importlib.metadata.Distribution.from_name = find_visible_distribution
"""
PREDICTION_ONLY_COMMAND = [sys.executable, "-c", HIDE_TRAINING_PACKAGES + tiny.COMMAND[-1]]


@pytest.fixture(scope="module")
def single_run(tmp_path_factory):
    return create_run("single", tmp_path_factory.mktemp("hosts"))


def read_requirements(file_name):
    lines = (tiny.ROOT / file_name).read_text().splitlines()
    return {line for line in lines if not line.startswith("#")}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the platform cannot fork")
def test_forked_child_predicts_and_exits(single_run):
    process = subprocess.run([sys.executable, "-c", PREDICT_AFTER_FORK, single_run], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_unpickled_predictor_needs_no_file_and_keeps_its_overrides(tmp_path):
    run_directory = create_run("single", tmp_path)
    predictor = pipeline.load(run_directory, {"predict.flip": True})
    expected = predictor.predict(IMAGES)
    content = pickle.dumps(predictor)
    (run_directory / "best.hdf5").unlink()
    assert pickle.loads(content).predict(IMAGES) == expected


def test_one_image_is_not_padded_and_gets_the_bulk_answer(single_run, monkeypatch):
    predictor = pipeline.load(single_run)
    expected = predictor.outputs(IMAGES)
    batch_sizes = []
    get_run_function = GraphRunner._get_run_function

    def get_recording_function(runner, unbatched):
        def run_batch(batch):
            batch_sizes.append(len(batch))
            return get_run_function(runner, unbatched)(batch)

        return run_batch

    monkeypatch.setattr(GraphRunner, "_get_run_function", get_recording_function)
    np.testing.assert_allclose(predictor.outputs(IMAGES[0]), expected[:1], atol=1e-6)
    assert batch_sizes == [1, 1]  # the backbone and the head


@pytest.mark.parametrize("task_name", ["single", "multi", "number", "anomaly"])
def test_every_task_predicts_without_the_training_packages(task_name, tmp_path):
    run_directory = create_run(task_name, tmp_path)
    IMAGES[0].save(tmp_path / "a.png")
    arguments = [run_directory, tmp_path / "a.png", "--csv", tmp_path / "a.csv", "--sort", tmp_path / "sorted"]
    process = tiny.run_stagefit("predict", *arguments, "--json", command=PREDICTION_ONLY_COMMAND)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)[0]["label"] == pipeline.load(run_directory).predict(IMAGES[0])[0].label


def test_server_and_library_predict_without_the_training_packages(single_run):
    with start_server(single_run, command=PREDICTION_ONLY_COMMAND) as server:
        assert server.client.get("/").status_code == 200
        (record,) = server.client.post("/predict", content=encode_image(IMAGES[0])).json()
    code = "import numpy, pipeline; print(pipeline.load(sys.argv[1]).predict(numpy.zeros((8, 8, 3)))[0].label)"
    process = tiny.run_stagefit(single_run, command=[sys.executable, "-c", HIDE_TRAINING_PACKAGES + code])
    assert {process.stdout.strip(), record["label"]} <= set(pipeline.load(single_run).classes), process.stderr


def test_training_without_its_packages_names_the_full_installation(data_directory, tmp_path):
    process = tiny.run_stagefit("train", data_directory, "--run", tmp_path / "run", command=PREDICTION_ONLY_COMMAND)
    assert process.returncode == 2 and "pip install ." in process.stderr, process.stderr
    assert not (tmp_path / "run").exists()


def test_prediction_requirements_are_all_but_the_training_packages():
    full_requirements = read_requirements("requirements.txt")
    prediction_requirements = read_requirements("requirements-predict.txt")
    assert prediction_requirements <= full_requirements
    omitted_names = {line.partition("==")[0] for line in full_requirements - prediction_requirements}
    distributions = packages_distributions()
    names = [name for module in TRAINING_MODULES for name in distributions.get(module, ())]
    assert omitted_names <= {re.sub(r"[_.]", "-", name).lower() for name in names}
