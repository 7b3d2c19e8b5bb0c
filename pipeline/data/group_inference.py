"""Inference of groups: each candidate from the metadata is confirmed or rejected by the images' content.

The test is how often an image's nearest neighbor of the same class is in its candidate group, compared with chance.
Images that are already known to share a group are not neighbors, so a candidate must add evidence of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.data.bursts import find_bursts
from pipeline.data.group_candidates import KeyCandidate, KeyKind, SequenceCandidate
from pipeline.data.group_descriptors import (
    compute_color_descriptors,
    compute_distances,
    compute_paired_distances,
    compute_structure_descriptors,
)
from pipeline.data.partitions import count_groups, get_group_sizes, link_groups, merge_partitions
from pipeline.data.scan import ImageMetadata

MIN_GROUPS_TO_SPLIT = 3
"""In a class: one for each split."""
MIN_GROUPS_TO_ESTIMATE = 5
"""In a class. Fewer clusters may be subclasses, and say little about a new group."""
_MIN_WORD_GROUPS = 20  # in a class, for values such as `beagle` to count as subjects and not as subclasses
_MAX_GROUP_FRACTION = 0.7  # of a class
_MIN_IMAGE_COUNT = 20
_QUERY_COUNT = 512
_REFERENCE_COUNT = 2048
_BATCH_SIZE = 128
_MIN_CHANCE_RATIO = 3
_MIN_HIT_RATE_MARGIN = 0.15
_DECISIVE_KAPPA = 0.8  # with very few groups, no hit rate reaches _MIN_CHANCE_RATIO
_MIN_Z_SCORE = 5
_EQUIVALENT_KAPPA_RATIO = 0.9
_MAX_ROUND_COUNT = 4
_WINDOW = 3  # images at most this far apart in a sequence can be linked
_EXCLUSION_WINDOW = 10  # and only those further apart serve as references
_MAX_LINK_QUANTILE = 0.04

type _Candidate = KeyCandidate | SequenceCandidate


@dataclass
class InferenceResult:
    group_ids: np.ndarray
    reasons: list[str] = field(default_factory=list)
    """For each grouping that was applied, a phrase that completes "groups from", with its evidence."""
    unused_reasons: list[str] = field(default_factory=list)
    """The same for those that leave too few groups to split."""


class _Evidence(NamedTuple):
    candidate: _Candidate
    descriptors: np.ndarray
    hit_rate: float
    chance_rate: float
    query_count: int

    @property
    def kappa(self) -> float:
        return (self.hit_rate - self.chance_rate) / max(1 - self.chance_rate, 1e-9)

    @property
    def is_confirmed(self) -> bool:
        margin = self.hit_rate - self.chance_rate
        variance = max(self.query_count * self.chance_rate * (1 - self.chance_rate), 1)
        # Mutual nearest neighbors are two hits from one event, which doubles the variance.
        is_significant = margin * self.query_count >= _MIN_Z_SCORE * math.sqrt(2 * variance)
        is_large = self.hit_rate >= _MIN_CHANCE_RATIO * self.chance_rate or self.kappa >= _DECISIVE_KAPPA
        return is_significant and is_large and margin >= _MIN_HIT_RATE_MARGIN

    def describe(self) -> str:
        relation = "in its group" if isinstance(self.candidate, KeyCandidate) else f"at most {_WINDOW} positions away"
        return (
            f"{self.candidate.origin} (an image's nearest neighbor is {relation} in {self.hit_rate:.0%} of cases, "
            f"against {self.chance_rate:.0%} by chance)"
        )


def infer_groups(
    images: Sequence[ImageMetadata],
    class_ids: np.ndarray,
    group_ids: np.ndarray,
    keys: Sequence[KeyCandidate],
    sequences: Sequence[SequenceCandidate],
    include_bursts: bool = True,
) -> InferenceResult:
    """Return `group_ids`, the groups that are known already, merged by each candidate that holds."""
    result = InferenceResult(group_ids)
    for key in keys:
        if not key.needs_confirmation:
            merged_ids = merge_partitions(result.group_ids, key.group_ids)
            reason = f"{key.origin} (an identifier of a subject or a sequence)"
            min_group_count = MIN_GROUPS_TO_SPLIT if key.kind is KeyKind.IDENTIFIER else MIN_GROUPS_TO_ESTIMATE
            if not _apply_partition(result, merged_ids, reason, class_ids, min_group_count):
                result.unused_reasons.append(reason)
    if len(images) < _MIN_IMAGE_COUNT:
        return result
    thumbnails = [image.thumbnail for image in images]
    structure = compute_structure_descriptors(thumbnails)
    # Digests order the images at random, and independently of their names.
    random_order = np.array(sorted(range(len(images)), key=lambda index: images[index].digest))
    candidates: list[_Candidate] = [*(key for key in keys if key.needs_confirmation), *sequences]
    if candidates:
        descriptor_sets = [structure, compute_color_descriptors(thumbnails)]
        _apply_confirmed_candidates(result, candidates, descriptor_sets, class_ids, random_order)
    if include_bursts:
        _apply_bursts(result, structure, group_ids, class_ids, random_order)
    return result


def _apply_partition(
    result: InferenceResult, group_ids: np.ndarray, reason: str, class_ids: np.ndarray, min_group_count: int
) -> bool:
    """Replace the groups of `result`, unless half of the images would be in classes with too few. Return whether."""
    if count_groups(group_ids) == count_groups(result.group_ids):
        return True
    class_sizes = np.bincount(class_ids)
    cell_ids, cell_sizes = np.unique(class_ids * len(group_ids) + group_ids, return_counts=True)
    cell_class_ids = cell_ids // len(group_ids)
    largest_sizes = np.zeros_like(class_sizes)
    np.maximum.at(largest_sizes, cell_class_ids, cell_sizes)
    has_few_groups = np.bincount(cell_class_ids) < np.minimum(class_sizes, min_group_count)
    has_dominant_group = largest_sizes > np.maximum(_MAX_GROUP_FRACTION * class_sizes, 1)
    if 2 * class_sizes[has_few_groups | has_dominant_group].sum() >= len(group_ids):
        return False
    result.group_ids = group_ids
    result.reasons.append(reason)
    return True


def _apply_confirmed_candidates(
    result: InferenceResult,
    candidates: list[_Candidate],
    descriptor_sets: list[np.ndarray],
    class_ids: np.ndarray,
    random_order: np.ndarray,
) -> None:
    """Apply one candidate in each round: the first of `candidates` whose evidence is about as strong as any."""
    for _ in range(_MAX_ROUND_COUNT):
        confirmed = [
            evidence
            for descriptors in descriptor_sets
            for evidence in _collect_evidence(candidates, descriptors, class_ids, result.group_ids, random_order)
            if evidence.is_confirmed
        ]
        confirmed.sort(key=lambda evidence: (candidates.index(evidence.candidate), -evidence.kappa))
        while confirmed:
            min_kappa = _EQUIVALENT_KAPPA_RATIO * max(evidence.kappa for evidence in confirmed)
            selected = next(evidence for evidence in confirmed if evidence.kappa >= min_kappa)
            confirmed = [evidence for evidence in confirmed if evidence.candidate is not selected.candidate]
            candidates = [candidate for candidate in candidates if candidate is not selected.candidate]
            if _apply_evidence(result, selected, class_ids, random_order):
                break
        else:
            return


def _apply_evidence(
    result: InferenceResult, evidence: _Evidence, class_ids: np.ndarray, random_order: np.ndarray
) -> bool:
    candidate = evidence.candidate
    if isinstance(candidate, KeyCandidate):
        merged_ids = merge_partitions(result.group_ids, candidate.group_ids)
        # A few values that occur in every class are conditions, such as a view or a magnification.
        cell_count = len(np.unique(class_ids * len(class_ids) + candidate.group_ids))
        may_be_subject = cell_count == count_groups(candidate.group_ids)
        may_be_subclass = may_be_subject and candidate.kind is KeyKind.WORD
        min_group_count = _MIN_WORD_GROUPS if may_be_subclass else MIN_GROUPS_TO_ESTIMATE
    else:
        pairs = _link_sequence(candidate.positions, evidence, class_ids, random_order)
        merged_ids = link_groups(result.group_ids, pairs)
        min_group_count = MIN_GROUPS_TO_SPLIT
        may_be_subject = True
    is_applied = _apply_partition(result, merged_ids, evidence.describe(), class_ids, min_group_count)
    if not is_applied and may_be_subject:
        result.unused_reasons.append(evidence.describe())
    return is_applied


def _collect_evidence(
    candidates: list[_Candidate],
    descriptors: np.ndarray,
    class_ids: np.ndarray,
    group_ids: np.ndarray,
    random_order: np.ndarray,
) -> list[_Evidence]:
    """Test each candidate on a sample of queries. Every image can be a query's neighbor."""
    counts = np.zeros((len(candidates), 2))
    query_count = 0
    queries = random_order[descriptors.any(1)[random_order]][:_QUERY_COUNT]
    for class_id in np.unique(class_ids[queries]):
        # Ties go to the first member, so the order of the members must not be that of their names.
        members = random_order[class_ids[random_order] == class_id]
        member_descriptors = descriptors[members]
        class_queries = queries[class_ids[queries] == class_id]
        for start in range(0, len(class_queries), _BATCH_SIZE):
            batch = class_queries[start : start + _BATCH_SIZE]
            is_eligible = group_ids[batch, None] != group_ids[members]
            distances = compute_distances(descriptors[batch], member_descriptors)
            nearest = np.where(is_eligible, distances, np.inf).argmin(1)
            query_count += int(is_eligible.any(1).sum())
            for index, candidate in enumerate(candidates):
                counts[index] += _score_queries(candidate, batch, members, is_eligible, nearest)
    return [
        _Evidence(candidate, descriptors, hit_count / query_count, chance_count / query_count, query_count)
        for candidate, (hit_count, chance_count) in zip(candidates, counts.tolist())
        if query_count
    ]


def _score_queries(
    candidate: _Candidate, queries: np.ndarray, members: np.ndarray, is_eligible: np.ndarray, nearest: np.ndarray
) -> tuple[float, float]:
    """Return the number of queries whose `nearest` member is related to them by `candidate`, and its expectation.

    A sequence is compared with a random order of each series, so that a directory's effect does not confirm it.
    """
    rows = np.arange(len(queries))
    if isinstance(candidate, KeyCandidate):
        is_related = candidate.group_ids[queries, None] == candidate.group_ids[members]
    else:
        is_related = _are_within_window(candidate.positions[queries], candidate.positions[members], _WINDOW)
        is_eligible = is_eligible & (candidate.series_ids[members[nearest], None] == candidate.series_ids[members])
    is_related &= is_eligible
    chances = np.count_nonzero(is_related, axis=1) / np.count_nonzero(is_eligible, axis=1).clip(1)
    return is_related[rows, nearest].sum(), chances.sum()


def _are_within_window(left_positions: np.ndarray, right_positions: np.ndarray, window: int) -> np.ndarray:
    left_column = left_positions[:, None]
    return (right_positions >= left_column - window) & (right_positions <= left_column + window)


def _compute_link_thresholds(
    positions: np.ndarray, descriptors: np.ndarray, members: np.ndarray, quantile: float
) -> np.ndarray:
    """Return for each of `members`, which are in random order, that `quantile` of its distances to distant members."""
    references = members[:_REFERENCE_COUNT]
    reference_descriptors = descriptors[references]
    rank = int(quantile * len(references))
    exclusion_window = min(_EXCLUSION_WINDOW, len(positions) // 5)
    thresholds = []
    for start in range(0, len(members), _BATCH_SIZE):
        batch = members[start : start + _BATCH_SIZE]
        distances = compute_distances(descriptors[batch], reference_descriptors)
        distances[_are_within_window(positions[batch], positions[references], exclusion_window)] = np.inf
        thresholds.append(np.partition(distances, rank)[:, rank].copy())
    return np.concatenate(thresholds)


def _link_sequence(
    positions: np.ndarray, evidence: _Evidence, class_ids: np.ndarray, random_order: np.ndarray
) -> np.ndarray:
    """Return the pairs (pairs, 2) of consecutive images that lie between two similar images within `_WINDOW`.

    Two images are similar if one is closer to the other than to nearly all distant images, of its class and of any.
    """
    descriptors = evidence.descriptors
    # Each chance link merges two groups, so the threshold is loose only if the descriptor misses many true links.
    quantile = _MAX_LINK_QUANTILE * (1 - evidence.kappa) ** 2
    thresholds = np.empty(len(positions), np.float32)
    thresholds[random_order] = _compute_link_thresholds(positions, descriptors, random_order, quantile)
    indices_by_class = random_order[np.argsort(class_ids[random_order], kind="stable")]
    for members in np.split(indices_by_class, np.bincount(class_ids).cumsum()[:-1]):
        class_thresholds = _compute_link_thresholds(positions, descriptors, members, quantile)
        thresholds[members] = np.minimum(thresholds[members], class_thresholds)
    order = np.argsort(positions)
    is_linked_to_next = np.zeros(len(order), bool)
    for offset in range(1, _WINDOW + 1):
        left = order[:-offset]
        right = order[offset:]
        distances = compute_paired_distances(descriptors[left], descriptors[right])
        is_similar = distances < np.maximum(thresholds[left], thresholds[right])
        starts = np.flatnonzero(is_similar & (positions[right] - positions[left] <= _WINDOW))
        is_linked_to_next[starts[:, None] + np.arange(offset)] = True
    return np.column_stack([order[:-1], order[1:]])[is_linked_to_next[:-1]]


def _apply_bursts(
    result: InferenceResult,
    descriptors: np.ndarray,
    copy_ids: np.ndarray,
    class_ids: np.ndarray,
    random_order: np.ndarray,
) -> None:
    """Merge the bursts among one image of each set of copies, so that copies do not count as evidence."""
    representatives = random_order[np.sort(np.unique(copy_ids[random_order], return_index=True)[1])]
    if len(representatives) < _MIN_IMAGE_COUNT:
        return
    # Links by content and by metadata can chain unrelated groups, so content adds to metadata only conservatively.
    has_metadata_groups = bool(result.reasons)
    max_size = len(class_ids)
    if has_metadata_groups:
        max_size = max(len(class_ids) // 10, 2 * int(np.bincount(result.group_ids).max()))
    for burst_ids in find_bursts(descriptors[representatives], attach_fragments=not has_metadata_groups):
        first_members = representatives[np.unique(burst_ids, return_index=True)[1]]
        merged_ids = link_groups(result.group_ids, np.column_stack([representatives, first_members[burst_ids]]))
        if np.bincount(merged_ids).max() <= max_size:
            burst_fraction = (get_group_sizes(burst_ids) > 1).mean()
            reason = f"content ({burst_fraction:.0%} of the images are in bursts, far more alike than other images)"
            _apply_partition(result, merged_ids, reason, class_ids, MIN_GROUPS_TO_ESTIMATE)
