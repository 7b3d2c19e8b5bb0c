"""Which images to offer next: a batch of similar images, or spot checks."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.analysis.active_learning import select_labelling_order
from pipeline.services.labelling.embedding import Embedding
from pipeline.services.labelling.learner import MIN_CHECK_COUNT, LiveModel, compute_novelties, fit_live_model
from pipeline.tasks import SingleLabel

BATCH_SIZE = 12
CHECK_BATCH_SIZE = 5
_MAX_RESERVED_COUNT = 200
_RESERVED_SHARE = 0.25
_MIN_EXPLORATION_COUNT = 60
_EXPLORATION_PER_CLASS = 8
_CONFIDENCE_EXPONENT = 0.3
_MAX_MEMBER_COUNT = 1024
_EARLY_CHECK_COUNT = 20
_EARLY_LABELS_PER_CHECK = 6
_LATE_LABELS_PER_CHECK = 20


class Ranking(NamedTuple):
    """What is known about the embedded images after some decisions."""

    embedding: Embedding
    model: LiveModel | None
    novelties: np.ndarray


class Batch(NamedTuple):
    indices: list[int]
    is_check: bool = False


def rank_images(embedding: Embedding, labels: Mapping[int, str], task_name: str) -> Ranking:
    model = fit_live_model(embedding, labels, task_name)
    points = model.points if model else embedding.point_sets[-1]
    return Ranking(embedding, model, compute_novelties(points, labels))


def select_next_batch(
    ranking: Ranking | None, undecided_indices: Sequence[int], reserved_indices: Collection[int], check_count: int
) -> Batch:
    """Return spot checks if they are due or nothing else is left, or else similar images."""
    check_indices = [index for index in undecided_indices if index in reserved_indices][:CHECK_BATCH_SIZE]
    candidate_indices = [index for index in undecided_indices if index not in reserved_indices]
    label_count = len(ranking.model.labels) - check_count if ranking and ranking.model else 0
    if check_indices and (is_check_due(label_count, check_count) or not candidate_indices):
        return Batch(check_indices, is_check=True)
    similar_indices = select_similar_images(ranking, candidate_indices) if ranking else []
    return Batch(similar_indices or candidate_indices[:1])


def select_reserved_indices(unlabelled_indices: list[int]) -> list[int]:
    """Return the images that are kept for spot checks. Image indices are in random order, so a prefix is a sample.

    They are in no other batch. If they were, the images left for spot checks would be a biased sample.
    """
    count = max(int(_RESERVED_SHARE * len(unlabelled_indices)), min(MIN_CHECK_COUNT, len(unlabelled_indices) // 2))
    return unlabelled_indices[: min(count, _MAX_RESERVED_COUNT)]


def is_check_due(label_count: int, check_count: int) -> bool:
    """Return whether the next batch should be of spot checks. `label_count` excludes the `check_count` spot checks."""
    next_count = check_count + CHECK_BATCH_SIZE
    early_count = min(next_count, _EARLY_CHECK_COUNT)
    return label_count >= _EARLY_LABELS_PER_CHECK * early_count + _LATE_LABELS_PER_CHECK * (next_count - early_count)


def select_similar_images(ranking: Ranking, candidate_indices: Collection[int]) -> list[int]:
    """Return up to `BATCH_SIZE` of the embedded candidates. With one class each, most should share their class."""
    embedding, model, novelties = ranking
    candidates = np.array([index for index in candidate_indices if index < len(novelties)], int)
    if not len(candidates):
        return []
    points = (model.points if model else embedding.point_sets[-1])[candidates]
    if model and not isinstance(model.task, SingleLabel):  # each image is decided alone
        uncertainties = (model.uncertainties[candidates] + 0.1) * novelties[candidates]
        order = select_labelling_order(points, uncertainties, np.zeros(len(points), bool), BATCH_SIZE)
        return candidates[order].tolist()
    if model and len(model.labels) >= max(_MIN_EXPLORATION_COUNT, _EXPLORATION_PER_CLASS * len(model.task.classes)):
        return _select_from_one_class(model, novelties, candidates)
    # To find the classes: a typical image that is unlike those labelled, and its neighbors.
    center = points[(novelties[candidates] * embedding.typicalities[candidates]).argmax()]
    return candidates[np.argsort(-(points @ center))[:BATCH_SIZE]].tolist()


def _select_from_one_class(model: LiveModel, novelties: np.ndarray, candidates: np.ndarray) -> list[int]:
    """Return images of the suggested class that has the most novel images for each of its labels.

    Each is the one that most raises the similarity of that class's images to their nearest label (greedy facility
    location). A wrong suggestion costs the user a decision and a right one costs none, so doubt lowers the priority.
    """
    class_indices = model.outputs[candidates].argmax(1)
    label_counts = Counter(model.labels.values())
    novelty_sums = np.bincount(class_indices, novelties[candidates] + 1e-6, len(model.task.classes))
    class_index = (novelty_sums / [label_counts[name] for name in model.task.classes]).argmax()
    members = candidates[class_indices == class_index][:_MAX_MEMBER_COUNT]
    weights = (1.01 - model.uncertainties[members]) ** _CONFIDENCE_EXPONENT
    similarities = (model.points[members] @ model.points[members].T).clip(0)
    coverage = 1 - novelties[members]
    rows: list[int] = []
    for _ in range(min(BATCH_SIZE, len(members))):
        gains = weights * (similarities - coverage).clip(0).sum(1)
        gains[rows] = -1
        rows.append(int(gains.argmax()))
        coverage = np.maximum(coverage, similarities[rows[-1]])
    return members[rows].tolist()
