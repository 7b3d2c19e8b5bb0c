"""Operations on arrays that hold one vector in each row."""

from collections.abc import Callable, Iterator

import numpy as np

type PivotScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Given (rows, width) vectors and (2, width) pivots, returns each row's position between the pivots."""


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` with rows of length 1. A row of zeros is unchanged."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def iterate_forest_leaves(
    vectors: np.ndarray, score_rows: PivotScorer, max_leaf_size: int, tree_count: int
) -> Iterator[np.ndarray]:
    """Yield the row indices of each leaf of a seeded forest, in which near rows tend to share a leaf.

    A node is halved between two random members, which adapts to dense clusters. A single leaf is yielded once.
    """
    rng = np.random.default_rng(0)

    def split_node(indices: np.ndarray) -> Iterator[np.ndarray]:
        if len(indices) <= max_leaf_size:
            yield indices
            return
        pivots = vectors[rng.choice(indices, 2, replace=False)]
        order = np.argsort(score_rows(vectors[indices], pivots), kind="stable")
        for half in np.array_split(indices[order], 2):
            yield from split_node(half)

    for _ in range(tree_count if len(vectors) > max_leaf_size else 1):
        yield from split_node(np.arange(len(vectors)))
