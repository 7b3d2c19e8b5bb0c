"""The rules that choose a size, taps and a backbone, and the models that they lead to."""

import numpy as np
import pytest
import tiny

from pipeline.common.cache import Cache
from pipeline.common.errors import UserError
from pipeline.config.loading import build_config, read_config_file
from pipeline.data.dataset import load_dataset
from pipeline.data.image_loader import ImageLoader
from pipeline.data.manifest import Sample
from pipeline.data.sampling import select_stratified_indices
from pipeline.inference.engine import InferenceEngine
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.models.frozen import describe_architecture
from pipeline.models.keras.network import (
    build_model,
    deserialize_model,
    get_layer_weights,
    serialize_architecture,
)
from pipeline.models.keras.subgraph import get_split_index
from pipeline.models.keras.weights.keras_files import infer_model_settings, match_keras_weights
from pipeline.models.layer_names import is_backbone_layer
from pipeline.models.registry import check_model_config, list_head_kinds
from pipeline.reporting.diagnostics.training import check_image_size
from pipeline.runs.state import RunState
from pipeline.tasks import create_task
from pipeline.training import model_selection
from pipeline.training.linear_probe import compute_head_logits, fit_head
from pipeline.training.model_selection import (
    Trial,
    choose_settings,
    compute_image_size,
    select_model,
)
from pipeline.training.trials import DetectionTrial

ALL_TAPS = (3, 6, 9, 12)
OBJECTS = {(3,): 2, (3, 6): 1.6, (3, 6, 9): 1.4, ALL_TAPS: 1, (12,): 0.8}
TEXTURES = {(3,): 0.4, (3, 6): 0.23, (3, 6, 9): 0.2, ALL_TAPS: 0.2, (12,): 0.3}


def load_preset(name, changes=None):
    return build_config(read_config_file(name), changes or {})


def run_selection(config, losses, images=2000, others=1.0, base=1.0, groups=None):
    """Return the choices and the trial count. `others` scales later sizes' losses, and `base` dinov2_base's."""
    trials = []

    def run(tried):
        factor = base if tried.model.backbone == "dinov2_base" else others if trials else 1
        trials.append(tried)
        return Trial(tried, lambda taps: np.full(256, losses[taps] * factor), lambda taps: None)

    chosen = choose_settings(config, [1.0] * images, run, groups).config
    return chosen.model.backbone, chosen.data.size, chosen.model.taps, len(trials)


def test_the_size_is_chosen_also_where_the_last_block_matters():
    assert run_selection(load_preset("fast"), OBJECTS, others=1.3) == ("dinov2_small", 140, (12,), 2)
    assert run_selection(load_preset("fast"), OBJECTS) == ("dinov2_small", 84, (12,), 2)
    assert run_selection(load_preset("accurate"), OBJECTS) == ("dinov2_small", 140, (12,), 3)


@pytest.mark.parametrize(
    ("preset", "changes", "smaller_loss", "expected_size"),
    [
        ("fast", {}, 1.5, 224),
        ("fast", {}, 1.2, None),
        ("fast", {"data.size": 140}, 1.5, None),
        ("accurate", {}, 2, None),
    ],
)
def test_a_larger_size_is_advised_only_if_the_loss_falls_steeply_up_to_a_size_chosen_for_speed(
    preset, changes, smaller_loss, expected_size
):
    factors = iter([1, smaller_loss, 1])

    def run(tried):
        factor = next(factors)
        return Trial(tried, lambda taps: np.full(256, OBJECTS[taps] * factor), lambda taps: None)

    selection = choose_settings(load_preset(preset, changes), [1.0] * 2000, run)
    state = RunState(config=selection.config, task=tiny.TASK, source="", larger_size=selection.larger_size)
    advice = [verdict["advice"] for verdict in check_image_size(state)]
    assert advice == (["In a new run, set data.size=224, or use --config accurate."] if expected_size else [])


def test_fast_drops_pixels_and_blocks_only_where_they_add_nothing():
    assert run_selection(load_preset("fast"), TEXTURES) == ("dinov2_small", 84, (3, 6, 9), 2)
    assert run_selection(load_preset("fast"), TEXTURES, others=1.3) == ("dinov2_small", 140, (3, 6, 9), 2)
    assert run_selection(load_preset("fast"), TEXTURES | {(3, 6, 9): 0.21}) == ("dinov2_small", 84, ALL_TAPS, 2)


def test_nothing_is_dropped_from_few_images_or_before_stages_that_train_the_last_blocks():
    assert run_selection(load_preset("fast"), TEXTURES, images=100) == ("dinov2_small", 140, ALL_TAPS, 1)
    assert run_selection(load_preset("fast"), TEXTURES, groups=200) == ("dinov2_small", 140, ALL_TAPS, 1)
    assert run_selection(load_preset("fast", {"stage2.epochs": 1}), TEXTURES) == ("dinov2_small", 140, ALL_TAPS, 1)


def test_accurate_takes_the_larger_backbone_only_where_it_pays():
    assert run_selection(load_preset("accurate"), OBJECTS, others=1.3, base=0.8) == ("dinov2_base", 196, (12,), 3)
    assert run_selection(load_preset("accurate"), OBJECTS, others=1.3, base=0.99) == ("dinov2_small", 224, (12,), 3)
    assert run_selection(load_preset("accurate"), TEXTURES, others=1.3, base=0.8) == ("dinov2_small", 224, ALL_TAPS, 2)
    assert (
        run_selection(load_preset("accurate", {"model.weights": "own.safetensors"}), OBJECTS, base=0.8)[0]
        == "dinov2_small"
    )


def test_what_the_user_set_stays():
    assert run_selection(load_preset("fast", {"data.size": 112}), TEXTURES) == ("dinov2_small", 112, (3, 6, 9), 1)
    assert run_selection(load_preset("fast", {"model.taps": [12]}), TEXTURES) == ("dinov2_small", 84, (12,), 2)


@pytest.mark.parametrize(
    ("aspects", "size"), [([2, 2, 2], [98, 196]), ([0.5] * 3, [196, 98]), ([0.7, 1.5, 1.5], 140), ([90], [70, 280])]
)
def test_the_size_follows_the_images_only_when_most_have_one_shape(aspects, size):
    assert compute_image_size(load_preset("fast"), aspects, 140) == size


def test_a_chosen_size_suits_the_backbone_and_resize_to():
    assert compute_image_size(load_preset("default"), [4], 100) == [80, 200]
    assert compute_image_size(load_preset("fast", {"data.resize_to": 230}), [1], 280) == 224


def test_the_sample_holds_several_images_of_each_class_in_it_and_survives_added_images():
    digests = np.random.default_rng(0).permutation(6000)
    samples = [Sample(str(index), str(index % 300), digest=f"{digest:08x}") for index, digest in enumerate(digests)]
    task = create_task("single", [sample.label for sample in samples])
    picked = select_stratified_indices(samples, np.arange(6000), task, 256)
    assert len(picked) == 256 and set(np.unique(np.array(picked) % 300, return_counts=True)[1]) == {12, 13}
    assert len(set(picked) & set(select_stratified_indices(samples[:-50], np.arange(5950), task, 256))) > 230


def test_the_sample_takes_one_image_of_each_group_before_a_second():
    samples = [Sample(str(index), "ab"[index // 500], digest=f"{index:08x}") for index in range(1000)]
    group_ids = np.arange(1000) // 10
    picked = select_stratified_indices(samples, group_ids, create_task("single", ["a", "b"]), 100)
    assert sorted(group_ids[picked]) == list(range(100))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.taps": [6, 13]}, "blocks 1 to 12"),
        ({"model.head": "kernel", "stage1.optimizer": "adam"}, "model.head=linear"),
        ({"data.size": [100, 200]}, r"data.size=\[98, 196\]"),
        ({"data.size": 14}, "data.size=28 or more"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_a_fix(changes, message):
    with pytest.raises(UserError, match=message):
        check_model_config(load_preset("fast", changes))


def test_a_head_that_later_stages_train_is_linear():
    assert list_head_kinds(load_preset("fast")) == ["linear", "kernel"]
    assert list_head_kinds(load_preset("fast", {"stage2.epochs": 1})) == ["linear"]


def test_choosing_reads_no_test_image_repeats_itself_and_leaves_its_features_to_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(model_selection, "_MIN_IMAGES_TO_DOWNSIZE", 10)
    monkeypatch.setattr(model_selection, "_MIN_GROUPS_TO_DOWNSIZE", 10)
    changes = {"model.backbone": "small_resnet", "model.pooling": "avg", "data.size": 8}
    config, root, cache = load_preset("fast", changes), tiny.write_classes(tmp_path), Cache(1)
    samples = [sample._replace(split="train") for sample in load_dataset(root, config, cache).samples]
    with_test = [*samples, Sample("absent.png", "ant", "test", digest="0" * 32)]
    cold, warm = (select_model(config, with_test, tiny.TASK, np.arange(len(with_test)), cache, root) for _ in range(2))
    chosen = cold.config
    assert chosen == warm.config == config.replace_settings({"model.taps": [1]})  # a tint shows in the first block
    model = build_model(chosen, tiny.TASK)
    for sample in samples:
        (root / sample.path).unlink()
    described = serialize_architecture(model), get_layer_weights(model.layers)
    assert FeatureExtractor(*described, ImageLoader(root, chosen, cache), cache).compute_features(samples).shape == (
        42,
        64,
    )


def test_a_kernel_head_in_keras_gives_the_solvers_logits_and_ends_at_the_last_tap():
    config = load_preset("fast", {"data.size": [28, 42], "model.taps": [1, 2]})
    model = build_model(config, tiny.TASK)
    assert [layer.name for layer in model.layers if is_backbone_layer(layer.name)][-1] == "block1_out"
    pixels = np.random.default_rng(0).uniform(0, 255, (12, 28, 42, 3)).astype(np.float32)
    described = serialize_architecture(model), get_layer_weights(model.layers)
    features = InferenceEngine(*described).embed(pixels.astype(np.uint8))
    rows, targets = np.arange(9), tiny.TASK.encode_targets(tiny.TASK.classes * 3)
    head = fit_head(features[:9], targets, tiny.TASK, rows < 3, rows, ["kernel"])
    architecture, _ = describe_architecture(config.replace_settings(head.settings), tiny.TASK)
    reopened = deserialize_model(architecture, described[1] | head.weights)
    expected = tiny.TASK.objective.compute_outputs(compute_head_logits(head.weights, features))
    np.testing.assert_allclose(reopened(np.floor(pixels)), expected, rtol=1e-4)
    assert np.ptp(expected) > 1e-3


@pytest.mark.parametrize("name", ["small_resnet", "mobilenet_v3", "dinov2_small"])
def test_later_stages_train_the_last_blocks_that_a_shortened_model_has(name):
    config = load_preset("phone", {"model.backbone": name, "data.size": 56, "model.taps": [1, 2]})
    model = build_model(config, tiny.TASK)
    first = {"small_resnet": "layer2_0_conv1", "mobilenet_v3": "blocks_1_0_conv_pw", "dinov2_small": "block1_norm1"}
    assert model.layers[get_split_index(model, config, 3)].name == first[name]
    assert get_split_index(model, config, 2) < get_split_index(model, config, 3)


def test_our_own_keras_export_of_a_transformer_gives_its_settings_and_weights_back(tmp_path):
    settings = {"data.size": [28, 42], "model.taps": [1], "model.head": "kernel", "model.centres": 5}
    model = build_model(load_preset("fast", settings), tiny.TASK)
    model.save(file := tmp_path / "model.keras")
    assert infer_model_settings(file) == settings | {"model.backbone": "dinov2_small"}
    weighted = [layer for layer in model.layers if layer.weights]
    assert tiny.are_weights_equal(match_keras_weights(file, weighted), get_layer_weights(model.layers))
    other = build_model(load_preset("fast", settings | {"data.size": 28}), tiny.TASK)
    with pytest.raises(UserError, match=r"'embedding' has the shapes(.|\n)*data.size=\[28, 42\]"):
        match_keras_weights(file, [layer for layer in other.layers if layer.weights])


@pytest.mark.parametrize(
    ("pooled_error", "patch_errors", "expected"),
    [
        (0.01, {}, ("auto", 140)),
        (0.1, {140: 0.09}, ("auto", 140)),
        (0.1, {140: 0.05, 224: 0.055}, ("patch", 224)),
        (0.1, {140: 0.03, 224: 0.06}, ("patch", 140)),
        (0.1, {140: 0, 224: 0}, ("patch", 140)),
    ],
)
def test_a_patch_head_is_tried_and_kept_only_where_it_helps(pooled_error, patch_errors, expected):
    """A trial that `patch_errors` lacks raises KeyError."""

    def run(tried):
        detection = DetectionTrial(lambda: pooled_error, lambda taps: patch_errors[tried.data.size])
        return Trial(tried, lambda taps: np.full(256, OBJECTS[taps]), lambda taps: None, detection)

    chosen = choose_settings(load_preset("fast"), [1.0] * 700, run).config
    assert (chosen.model.head, chosen.data.size) == expected
