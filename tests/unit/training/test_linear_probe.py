"""Solved heads, as functions of arrays."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from pipeline.tasks import create_task
from pipeline.training import linear_probe
from pipeline.training.folds import assign_folds
from pipeline.training.kernel_centers import has_single_image_centers
from pipeline.training.linear_probe import compute_head_logits, compute_learning_curve, expand_to_hidden_layer, fit_head
from pipeline.training.ridge import DualRidge, PrimalRidge


def encode_labels(labels, name="single"):
    labels = [str(label) for label in labels]
    task = create_task(name, labels)
    return task.encode_targets(labels), task


def make_blobs(counts, width=40, gap=1.0, seed=0):
    classes = np.repeat(np.arange(len(counts)), counts)
    centers = np.random.default_rng(99).standard_normal((len(counts), width)) * gap
    noise = np.random.default_rng(seed).standard_normal((len(classes), width))
    return (centers[classes] + noise + 3).astype(np.float32), classes


def get_refit_weights(head):
    return head.weights | head.refit_weights


def fit_with_holdout(features, targets, task, **options):
    rows = np.arange(len(features))
    return fit_head(features, targets, task, rows % 5 == 0, options.pop("group_ids", rows), **options)


@pytest.mark.parametrize("form", ["dual", "primal"])
def test_closed_forms_equal_scikit_learn_fitted_without_the_rows(form):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((30, width)).astype(np.float32) + 1 for width in (6, 2))
    group_ids = rng.permutation([0] * 12 + [1] * 3 + [2] * 3 + list(range(3, 15)))
    solver = DualRidge(x @ x.T, y, 2) if form == "dual" else PrimalRidge(lambda rows: x[rows], y, 2)
    scores = solver.predict_out_of_fold(group_ids)
    for group in range(15):
        is_omitted = group_ids == group
        expected = Ridge(2).fit(x[~is_omitted], y[~is_omitted])
        np.testing.assert_allclose(scores[is_omitted], expected.predict(x[is_omitted]), atol=1e-3)
        coefficients, intercept = solver.solve_without(np.flatnonzero(is_omitted))
        np.testing.assert_allclose(x.T @ coefficients if form == "dual" else coefficients, expected.coef_.T, atol=1e-3)
        np.testing.assert_allclose(intercept, expected.intercept_, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"kinds": ["linear"]}, {"kinds": ["kernel"]}, {"kinds": ["kernel"], "max_center_count": 90}]
)
def test_random_labels_stay_at_chance_with_more_features_than_images_and_with_copies(options):
    rng = np.random.default_rng(0)
    image_indices = np.repeat(np.arange(150), 2)
    features = rng.standard_normal((150, 1000)).astype(np.float32)[image_indices]
    targets, task = encode_labels(rng.integers(0, 3, 150)[image_indices])
    head = fit_with_holdout(features, targets, task, group_ids=image_indices, **options)
    loss, accuracy = task.objective.compute_loss_and_accuracy(head.out_of_fold_logits, targets)
    assert accuracy < 0.44 and loss > 0.97 * np.log(3)


@pytest.mark.parametrize(
    "options", [{"kinds": ["linear"]}, {"kinds": ["kernel"]}, {"kinds": ["kernel"], "max_center_count": 30}]
)
@pytest.mark.parametrize("name", ["single", "multi", "number"])
def test_every_task_is_learned_and_out_of_fold_agrees_with_new_images(name, options):
    def make_dataset(seed):
        features, classes = make_blobs([60] * 4, gap=0.7, seed=seed)
        return features, [["", "a", "b", "a|b"][c] if name == "multi" else str(c) for c in classes]

    (features, labels), (new_features, _) = make_dataset(0), make_dataset(1)
    targets, task = encode_labels(labels, name)
    head = fit_with_holdout(features, targets, task, **options)
    estimate = task.objective.compute_loss_and_accuracy(head.out_of_fold_logits, targets)[1]
    assert estimate > 0.65
    for weights in head.weights, get_refit_weights(head):
        assert task.objective.compute_loss_and_accuracy(compute_head_logits(weights, new_features), targets)[
            1
        ] == pytest.approx(estimate, abs=0.06)


@pytest.mark.parametrize("kind", linear_probe.HEAD_KINDS)
def test_held_out_labels_reach_only_the_refitted_head(kind):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((100, 500)).astype(np.float32)
    targets, task = encode_labels(rng.integers(0, 4, 100))
    head = fit_with_holdout(features, targets, task, kinds=[kind])
    assert task.objective.compute_accuracies(head.held_out_logits, targets[::5]).mean() < 0.5
    assert (
        task.objective.compute_accuracies(
            compute_head_logits(get_refit_weights(head), features[::5]), targets[::5]
        ).mean()
        > 0.75
    )


def test_the_kernel_is_chosen_where_no_line_separates_the_classes():
    features = np.random.default_rng(0).standard_normal((300, 4)).astype(np.float32)
    targets, task = encode_labels(features[:, 0] * features[:, 1] > 0)
    head = fit_with_holdout(features, targets, task)
    assert head.settings == {"model.head": "kernel", "model.centres": 150}
    assert task.objective.compute_accuracies(head.out_of_fold_logits, targets).mean() > 0.85


def test_a_rare_class_is_answered_and_more_so_with_balanced_weights():
    features, classes = make_blobs([300, 300, 8], width=300, gap=0.25)
    new_features, _ = make_blobs([0, 0, 200], width=300, gap=0.25, seed=1)
    targets, task = encode_labels(classes)
    plain, balanced = (
        (
            compute_head_logits(
                get_refit_weights(fit_with_holdout(features, targets, task, sample_weights=weights)), new_features
            ).argmax(1)
            == 2
        ).mean()
        for weights in (None, task.objective.compute_sample_weights(targets, True))
    )
    assert 0.1 < plain < balanced and balanced > 0.5


@pytest.mark.parametrize("group_ids", [np.arange(6), np.zeros(6, int)])
def test_two_images_a_class_are_enough(group_ids):
    (features, classes), (new_features, _) = make_blobs([2] * 3, gap=2), make_blobs([2] * 3, gap=2, seed=1)
    head = fit_with_holdout(features, *encode_labels(classes), group_ids=group_ids)
    assert compute_head_logits(get_refit_weights(head), new_features).argmax(1).tolist() == classes.tolist()


def test_features_that_never_vary_give_finite_weights():
    for kind in linear_probe.HEAD_KINDS:
        head = fit_with_holdout(np.ones((10, 8), np.float32), *encode_labels([0, 1] * 5), kinds=[kind])
        assert all(np.isfinite(array).all() for arrays in get_refit_weights(head).values() for array in arrays)


@pytest.mark.parametrize("kind", linear_probe.HEAD_KINDS)
def test_past_the_limits_a_sample_of_rows_stands_for_all(kind, monkeypatch):
    for name, value in {"_MAX_SYSTEM_SIZE": 80, "_NYSTROM_CENTER_COUNT": 60, "_SEARCH_ROW_COUNT": 50}.items():
        monkeypatch.setattr(linear_probe, name, value)
    (features, classes), (new_features, _) = make_blobs([100] * 3, width=100), make_blobs([100] * 3, width=100, seed=1)
    head = fit_with_holdout(features, *encode_labels(classes), kinds=[kind])
    assert len(head.refit_weights["head_logits"][0]) == {"linear": 100, "kernel": 60}[kind]
    assert (compute_head_logits(get_refit_weights(head), new_features).argmax(1) == classes).mean() > 0.98


def test_the_learning_curve_doubles_the_images_and_rises():
    features, classes = make_blobs([80] * 4, width=200, gap=0.2)
    targets, task = encode_labels(classes)
    curve = compute_learning_curve(features, targets, task, np.arange(320), fit_with_holdout(features, targets, task))
    assert [point["images"] for point in curve] == [40, 80, 160, 320]
    assert curve[0]["accuracy"] + 0.1 < curve[-1]["accuracy"] and curve[0]["loss"] > curve[-1]["loss"]


@pytest.mark.parametrize("units", [128, 11, 6, 5])
def test_a_hidden_layer_starts_with_the_probes_logits(units):
    features, classes = make_blobs([20] * 5)
    probe = fit_with_holdout(features, *encode_labels(classes), kinds=["linear"]).weights
    weights = expand_to_hidden_layer(probe, features, units, seed=0)
    (hidden_kernel, hidden_bias), (output_kernel, output_bias) = weights["head_hidden"], weights["head_logits"]
    assert hidden_kernel.shape == (40, units) and output_kernel.shape == (units, 5)
    logits = np.maximum(features @ hidden_kernel + hidden_bias, 0) @ output_kernel + output_bias
    np.testing.assert_allclose(logits, compute_head_logits(probe, features), atol=1e-3)


@pytest.mark.parametrize(("class_size", "group_size"), [(2, 1), (3, 1), (2, 5)])
def test_the_estimate_from_few_groups_per_class_is_close_to_the_accuracy_on_new_images(class_size, group_size):
    estimates = []
    accuracies = []
    for seed in range(20):
        features, classes = make_blobs([class_size] * 3, width=400, gap=0.25, seed=seed)
        test_features, test_classes = make_blobs([50] * 3, width=400, gap=0.25, seed=100 + seed)
        group_ids = np.repeat(np.arange(len(classes)), group_size)
        head = fit_with_holdout(features[group_ids], *encode_labels(classes[group_ids]), group_ids=group_ids)
        estimates.append((head.out_of_fold_logits.argmax(1) == classes[group_ids]).mean())
        accuracies.append(
            (compute_head_logits(get_refit_weights(head), test_features).argmax(1) == test_classes).mean()
        )
    assert np.mean(accuracies) > 0.6
    assert np.mean(accuracies) - 0.2 < np.mean(estimates) < np.mean(accuracies) + 0.05


def test_folds_keep_groups_with_several_classes_whole():
    rng = np.random.default_rng(0)
    group_ids = rng.integers(0, 25, 60)
    targets, task = encode_labels(rng.integers(0, 6, 60))
    fold_ids = assign_folds(targets, group_ids, task).ids
    assert len(set(zip(group_ids, fold_ids))) == len(set(group_ids))
    assert 2 <= len(set(fold_ids)) < len(set(group_ids))


def test_a_class_that_is_one_group_is_not_scored_and_costs_no_confidence():
    features, classes = make_blobs([40] * 3)
    targets, task = encode_labels(classes)
    group_ids = np.where(classes == 2, 999, np.arange(120))
    assert assign_folds(targets, group_ids, task).is_scorable.tolist() == (classes != 2).tolist()
    head = fit_head(features, targets, task, np.zeros(120, bool), group_ids)
    test_features, _ = make_blobs([40] * 3, seed=1)
    assert task.objective.compute_losses(compute_head_logits(head.weights, test_features), targets).mean() < 0.1
    assert not assign_folds(targets, classes, task).is_scorable.any()


@pytest.mark.parametrize("class_size", [3, 10, 60])
def test_no_kernel_center_is_the_features_of_one_image(class_size):
    features, classes = make_blobs([class_size] * 2, width=500, gap=0.3)
    weights = fit_with_holdout(features, *encode_labels(classes), kinds=["kernel"]).weights
    mean, variance = weights["head_standardize"]
    rows = (features - mean) / np.sqrt(variance)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    centers, offsets = weights["head_kernel"]
    assert np.abs(rows @ centers).max() < 0.7
    assert centers.shape[1] < len(features)
    assert not has_single_image_centers(weights)
    assert has_single_image_centers({"head_kernel": [rows.T, offsets]})


def compute_regression_error(features, values, test_features, test_values):
    targets, task = encode_labels(values, "number")
    head = fit_with_holdout(features, targets, task)
    outputs = task.objective.compute_outputs(compute_head_logits(get_refit_weights(head), test_features))
    return np.abs(outputs[:, 0] - test_values).mean(), np.flatnonzero(head.is_outlier).tolist()


@pytest.mark.parametrize("outliers", [{3: 100}, {3: 1e9, 10: -999, 41: 12}])
def test_mistyped_targets_are_named_and_do_not_raise_the_error(outliers):
    rng = np.random.default_rng(0)
    values = rng.random(400)
    features = (values[:, None] * rng.standard_normal(60) + 0.3 * rng.standard_normal((400, 60))).astype(np.float32)
    train_values = values[:200].copy()
    clean_error, clean_indices = compute_regression_error(features[:200], train_values, features[200:], values[200:])
    train_values[list(outliers)] = list(outliers.values())
    error, indices = compute_regression_error(features[:200], train_values, features[200:], values[200:])
    assert (clean_indices, indices) == ([], list(outliers))
    assert error < 1.15 * clean_error


def test_extreme_targets_that_the_features_explain_are_kept():
    features, classes = make_blobs([295, 5], gap=2)
    test_features, _ = make_blobs([0, 20], gap=2, seed=1)
    values = np.random.default_rng(0).random(300) + 50 * classes
    error, outlier_indices = compute_regression_error(features, values, test_features, 50.5)
    assert outlier_indices == []
    assert error < 10
