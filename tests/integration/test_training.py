import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny
from PIL import Image

import pipeline
from pipeline.config.loading import build_config
from pipeline.data.manifest import SPLIT_NAMES
from pipeline.graph import hardware
from pipeline.models.keras.network import build_model, get_layer_weights
from pipeline.models.keras.subgraph import Subgraph, get_split_index
from pipeline.runs.request import create_request
from pipeline.runs.state import ComputePolicy
from pipeline.services.lr_find import find_learning_rate
from pipeline.services.sanity import run_sanity_check
from pipeline.training.gradient import stage_policy
from pipeline.training.gradient.distributed import get_distributed_context
from pipeline.training.gradient.submodel import TrainableSubmodel

RESNET_SETTINGS = {"model.backbone": "small_resnet"}


def test_a_run_directory_has_the_documented_files(finished_run):
    names = {path.name for path in finished_run.iterdir()}
    assert names >= {"config.yaml", "split.csv", "log.csv", "last.hdf5", "best.hdf5", "stage3.hdf5", "report.html"}
    header = "stage,epoch,learning_rate,loss,accuracy,val_loss,val_accuracy,seconds"
    assert (finished_run / "log.csv").read_text().splitlines()[0] == header
    assert [row["stage"] + row["epoch"] for row in tiny.read_log(finished_run)] == ["11", "12", "21", "22", "31", "32"]
    assert float(tiny.read_log(finished_run)[-1]["val_loss"]) < float(tiny.read_log(finished_run)[0]["val_loss"])
    assert {row["split"] for row in tiny.read_csv_rows(finished_run / "split.csv")} == set(SPLIT_NAMES)


def test_plain_keras_reproduces_the_metrics(finished_run, data_directory):
    model = keras.models.load_model(finished_run / "best.hdf5", compile=False)
    metrics = json.loads((finished_run / "metrics.json").read_text())
    test_rows = [row for row in tiny.read_csv_rows(finished_run / "split.csv") if row["split"] == "test"]
    probabilities = model(
        np.array([Image.open(data_directory / row["path"]).resize((8, 8)) for row in test_rows], "float32")
    ).numpy()
    labels = [metrics["classes"].index(row["label"]) for row in test_rows]
    assert (probabilities.argmax(1) == labels).mean() == metrics["test_accuracy"]
    assert -np.log(probabilities[range(len(test_rows)), labels]).mean() == pytest.approx(
        metrics["test"]["loss"], rel=1e-4
    )


def test_frozen_weights_and_statistics_do_not_change(data_directory, tmp_path):
    run = tiny.train_run(
        data_directory,
        tmp_path / "run",
        RESNET_SETTINGS | {"stage3.batch_norm": "frozen", "stage3.weight_decay": 0.1},
        stage=1,
    ).run

    initial_weights = get_layer_weights(build_model(pipeline.load(run).config, tiny.TASK).layers)

    def find_changed_layers(old_weights):
        new_weights = tiny.read_weights(run / "last.hdf5")
        return {
            name for name in old_weights if not tiny.are_weights_equal({0: old_weights[name]}, {0: new_weights[name]})
        }

    assert find_changed_layers(initial_weights) == {"head_hidden", "head_logits"}
    initial_weights = tiny.read_weights(run / "best.hdf5")
    tiny.train_run(None, run, stage=2, base={})
    assert find_changed_layers(initial_weights) == {
        name for name in initial_weights if name.startswith(("head", "layer3"))
    }
    initial_weights = tiny.read_weights(run / "best.hdf5")
    tiny.train_run(None, run, base={})
    assert {"layer3_0_conv2", "head_logits"} <= find_changed_layers(initial_weights)
    assert not {
        name
        for name in find_changed_layers(initial_weights)
        if "bn" in name or name.startswith(("layer1", "layer2", "layer3_0_conv1"))
    }


def test_batch_norm_after_the_split_index_trains_as_in_the_full_model():
    plain_step = {"model.dropout": 0, "model.centre_hidden": False, "stage2.batch_norm": "update"}
    config = build_config(tiny.TINY_SETTINGS, RESNET_SETTINGS, plain_step)
    model = build_model(config, tiny.TASK)
    pixels = np.array([tiny.generate_image(index % 3, index, 8) for index in range(9)], "float32")
    labels = np.arange(9) % 3
    split_index = get_split_index(model, config, 2)
    old_weights = get_layer_weights(model.layers)
    submodel = TrainableSubmodel(
        model,
        config,
        2,
        ComputePolicy(first_cut=1, int8=False, precision="float32", xla=False),
        get_distributed_context(),
        tiny.TASK,
    )
    submodel.load_state(old_weights, [], 0)
    submodel.model.optimizer.learning_rate = 10
    rows = np.hstack([np.reshape(x, (9, -1)) for x in Subgraph(model, 1, split_index).run([pixels])])
    submodel.train_step(rows, np.eye(3, dtype="float32")[labels], np.ones(9, "float32"))
    for layer in model.layers[:split_index]:
        layer.trainable = False
    model.compile(keras.optimizers.SGD(10.0, momentum=0.9), "sparse_categorical_crossentropy")
    model.train_on_batch(pixels, labels)
    for name, arrays in submodel.get_weights(old_weights).items():
        for actual, expected, initial in zip(arrays, model.get_layer(name).get_weights(), old_weights[name]):
            assert np.linalg.norm(actual - expected) <= 0.01 * np.linalg.norm(expected - initial), name


@pytest.mark.parametrize("int8", [False, True])
def test_an_empty_a_warm_and_a_capped_cache_give_identical_weights(int8, data_directory, tmp_path, monkeypatch, capsys):
    for name, cache, max_gb in (("empty", "one", 1), ("warm", "one", 1), ("capped", "two", 3e-5)):
        monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / cache))
        tiny.train_run(data_directory, tmp_path / name, {"speed.int8": int8, "speed.store_gb": max_gb})
        assert ("computed again" in capsys.readouterr().err) == (name == "capped")
    assert 0 < sum(map(len, tiny.read_file_contents(tmp_path / "two").values())) <= 45_000
    tiny.assert_same_run(tmp_path / "empty", tmp_path / "warm")
    tiny.assert_same_run(tmp_path / "empty", tmp_path / "capped")


def test_a_later_command_reuses_the_cached_rows(data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "cache"))
    tiny.train_run(data_directory, tmp_path / "run")
    old_files = tiny.read_file_contents(tmp_path / "cache")
    tiny.train_run(None, tmp_path / "run", {"stage3.epochs": 4}, base={})
    new_files = tiny.read_file_contents(tmp_path / "cache")
    assert old_files.items() <= new_files.items()
    assert len(new_files) == len(old_files) + 2  # the new best model's training and validation features, for `familiar`


@pytest.mark.parametrize("is_centered", [True, False])
def test_centering_keeps_the_mean_weight_of_each_hidden_unit(is_centered, data_directory, tmp_path):
    tiny.train_run(
        data_directory, tmp_path / "run", {"model.centre_hidden": is_centered, "stage1.optimizer": "adam"}, stage=1
    )
    kernel, _ = tiny.read_weights(tmp_path / "run/last.hdf5")["head_hidden"]
    assert (np.abs(kernel.mean(0)).max() < 1e-6) == is_centered


def test_another_seed_gives_another_result(data_directory, finished_run, tmp_path):
    assert (
        tiny.read_log(tiny.train_run(data_directory, tmp_path / "run", {"seed": 1}, stage=1).run)
        != tiny.read_log(finished_run)[:2]
    )


def test_the_finder_commits_nothing_and_its_rate_is_used(data_directory, tmp_path):
    plot, (hint,) = find_learning_rate(create_request(data_directory, tmp_path / "typed", None, tiny.TINY_SETTINGS, 1))
    assert Image.open(plot).width > 500
    assert not (tmp_path / "typed/last.hdf5").exists()
    tiny.train_run(None, tmp_path / "typed", {hint.key: hint.value}, stage=1, base={})
    tiny.train_run(data_directory, tmp_path / "auto", {hint.key: "auto"}, stage=1)
    assert tiny.read_log(tmp_path / "typed") == tiny.read_log(tmp_path / "auto")
    assert f"learning_rate: {hint.value}" in (tmp_path / "auto/config.yaml").read_text()


def test_sanity_passes_on_real_differences_and_fails_without_them(data_directory, tmp_path):
    overrides = tiny.TINY_SETTINGS | {"stage1.train_from": "all", "model.hidden_units": 64}
    assert run_sanity_check(create_request(data_directory, tmp_path / "run", None, overrides, None)).passed
    for index in range(20):
        class_directory = tmp_path / "blank" / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (10 + index, 10)).save(class_directory / f"{index}.png")
    assert not run_sanity_check(create_request(tmp_path / "blank", tmp_path / "run", None, overrides, None)).passed
    assert not (tmp_path / "run").exists()


def test_early_stopping(data_directory, tmp_path):
    tiny.train_run(
        data_directory, tmp_path / "run", {"stage1.epochs": 20, "stage1.patience": 2, "stage1.min_delta": 5}, stage=1
    )
    assert len(tiny.read_log(tmp_path / "run")) == 3


@pytest.mark.parametrize("names", [("a", "b"), ("a", "b", "c")])
def test_a_linear_head_is_solved_directly(names, tmp_path):
    data = tiny.write_classes(tmp_path / "data", names, range(30))
    overrides = {"model.hidden_units": 0, "stage1.optimizer": "lbfgs", "stage1.epochs": 1}
    (row,) = tiny.read_log(tiny.train_run(data, tmp_path / "run", overrides, stage=1).run)
    assert float(row["val_accuracy"]) == 1


@pytest.mark.parametrize(
    "overrides",
    [{"loss.label_smoothing": 0.2}, {"loss.class_balanced": True}, {"stage1.weight_decay": 1}, {"model.l2": 1}],
)
def test_each_option_of_the_loss_changes_training(overrides, data_directory, finished_run, tmp_path):
    tiny.train_run(data_directory, tmp_path / "run", overrides, stage=1)
    assert not tiny.are_weights_equal(
        tiny.read_weights(tmp_path / "run/stage1.hdf5"), tiny.read_weights(finished_run / "stage1.hdf5")
    )


def test_tensorboard_gets_each_epoch(data_directory, tmp_path):
    tiny.train_run(data_directory, tmp_path / "run", {"tensorboard": True}, stage=1)
    (file,) = (tmp_path / "run/tensorboard/stage1/validation").iterdir()
    events = tf.compat.v1.train.summary_iterator(str(file))
    assert [event.step for event in events for value in event.summary.value if value.tag == "epoch_loss"] == [0, 1]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_xla_and_mixed_precision_train_and_save_float32(precision, data_directory, finished_run, tmp_path):
    run = tiny.train_run(
        data_directory, tmp_path / "run", {"speed.xla": True, "speed.precision": precision}, stage=(1, 2)
    ).run
    assert float(tiny.read_log(run)[-1]["val_loss"]) == pytest.approx(
        float(tiny.read_log(finished_run)[3]["val_loss"]), rel=0.1
    )
    assert {array.dtype.name for arrays in tiny.read_weights(run / "last.hdf5").values() for array in arrays} == {
        "float32"
    }


@pytest.mark.parametrize("train_from", ["all", "block2"])
def test_blocks_train_in_bfloat16_where_the_processor_has_it_and_resume_where_not(
    train_from, data_directory, tmp_path, monkeypatch, capsys
):
    overrides = {"stage1.train_from": train_from, "stage2.epochs": 0, "stage3.epochs": 0}
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: True)
    float32_run = tiny.train_run(data_directory, tmp_path / "small", overrides).run
    assert "bfloat16" not in capsys.readouterr().err
    monkeypatch.setattr(stage_policy, "_MIN_BFLOAT16_MAC_COUNT", 0)
    run = tiny.train_run(data_directory, tmp_path / "run", overrides).run
    assert "in mixed bfloat16" in capsys.readouterr().err
    assert float(tiny.read_log(run)[-1]["val_loss"]) == pytest.approx(
        float(tiny.read_log(float32_run)[-1]["val_loss"]), rel=0.1
    )
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: False)
    tiny.train_run(data_directory, run, overrides | {"stage1.epochs": 3})
    assert "bfloat16" not in capsys.readouterr().err
    assert len(tiny.read_log(run)) == 3


@pytest.mark.parametrize(("warmup_epochs", "expected_range"), [(0, (0, 2e-5)), (1, (1e-3, 1e-3))])
def test_the_finder_raises_the_rate_of_adam_after_a_warmup(warmup_epochs, expected_range, data_directory, tmp_path):
    settings = tiny.TINY_SETTINGS | {"model.backbone": "small_resnet", "finder.end": 1e-4, "finder.steps": 10}
    settings |= {"stage1.train_from": "layer3", "stage1.optimizer": "adam", "stage1.warmup_epochs": warmup_epochs}
    hint = find_learning_rate(create_request(data_directory, tmp_path / "run", None, settings, 1)).hints[-1]
    low, high = expected_range
    assert low <= float(hint.value) <= high


def test_the_finder_never_gives_adam_a_rate_that_erases_the_backbone(run_directory):
    settings = {"stage2.optimizer": "adam", "finder.start": 0.05, "finder.end": 0.1, "finder.steps": 10}
    hint = find_learning_rate(create_request(None, run_directory, None, settings, 2, redo=2)).hints[-1]
    assert float(hint.value) == 0.003
