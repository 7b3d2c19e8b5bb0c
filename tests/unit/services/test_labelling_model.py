import numpy as np

from pipeline.data.duplicates import find_connected_components
from pipeline.services.labelling.batches import (
    rank_images,
    select_next_batch,
    select_reserved_indices,
    select_similar_images,
)
from pipeline.services.labelling.bursts import find_burst_pairs
from pipeline.services.labelling.embedding import Embedding, compute_typicalities, fit_projections
from pipeline.services.labelling.learner import estimate_accuracy, fit_live_model, measure_trend


def create_embedding(features):
    (projection,) = fit_projections(features.astype(np.float32), features.shape[1])
    points = projection.transform(features.astype(np.float32))
    group_ids = np.zeros(len(points), int)
    for group_id, indices in enumerate(find_connected_components(len(points), find_burst_pairs(points))):
        group_ids[indices] = group_id
    return Embedding([points], compute_typicalities(points), group_ids)


def generate_classes(image_count, separation):
    rng = np.random.default_rng(0)
    class_indices = rng.integers(0, 4, image_count)
    features = separation * rng.standard_normal((4, 64))[class_indices] + rng.standard_normal((image_count, 64))
    return create_embedding(features), [f"class {index}" for index in class_indices]


def test_bursts_do_not_inflate_the_estimate_of_labels_that_cannot_be_learned():
    rng = np.random.default_rng(0)
    burst_ids = rng.permutation(np.arange(480) // 6)
    embedding = create_embedding(rng.standard_normal((80, 128))[burst_ids] + 0.3 * rng.standard_normal((480, 128)))
    labels = {index: "ab"[burst_id % 2] for index, burst_id in enumerate(burst_ids)}
    estimates = []
    for group_ids in (embedding.group_ids, np.arange(480)):
        model = fit_live_model(embedding._replace(group_ids=group_ids), labels, "single")
        estimates.append(estimate_accuracy(model, set(range(60)), group_ids))
    grouped_estimate, ungrouped_estimate = estimates
    assert grouped_estimate.low < 0.5 < ungrouped_estimate.low
    assert grouped_estimate.image_count == len(set(burst_ids[:60]))


def test_the_first_batches_are_pure_find_every_class_and_are_followed_by_spot_checks():
    embedding, true_labels = generate_classes(400, separation=1)
    reserved_indices = set(select_reserved_indices(list(range(400))))
    labels = {}
    for _ in range(4):
        candidate_indices = set(range(400)) - reserved_indices - labels.keys()
        indices = select_similar_images(rank_images(embedding, labels, "single"), candidate_indices)
        assert len({true_labels[index] for index in indices}) == 1
        labels |= {index: true_labels[index] for index in indices}
    assert (
        len(labels),
        len(set(labels.values())),
    ) == (48, 4)
    undecided_indices = [index for index in range(400) if index not in labels]
    batch = select_next_batch(rank_images(embedding, labels, "single"), undecided_indices, reserved_indices, 0)
    assert batch == ([0, 1, 2, 3, 4], True)


def test_a_plateau_is_reported_only_when_recent_labels_change_few_answers():
    for separation, expected in ((1, True), (0.15, False)):
        embedding, labels = generate_classes(400, separation)
        model = fit_live_model(embedding, dict(enumerate(labels[:120])), "single")
        assert measure_trend(model).has_plateaued == expected
