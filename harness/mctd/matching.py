"""Which centroid each class is pulled towards (Sec. 3.2)."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from harness.data.dataset import Indices


def spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(sizes, initial=0)))


def match(similarities: NDArray[np.floating], tasks: Sequence[int], centroids: Sequence[int]) -> Indices:
    """Eq. 3: within each task, the assignment of classes to distinct centroids with the largest total similarity.

    `similarities` has a row per class: its prototype's (Eq. 2) dot product with every centroid. A class that is absent
    from the batch has a row of NaN, and gets -1.
    """
    present = np.isfinite(similarities).all(axis=1)
    assignment = np.full(len(similarities), -1, dtype=np.int64)
    for (first_class, end_class), (first, end) in zip(spans(tasks), spans(centroids), strict=True):
        classes = first_class + present[first_class:end_class].nonzero()[0]
        rows, columns = linear_sum_assignment(similarities[classes, first:end], maximize=True)
        assignment[classes[rows]] = first + columns
    return assignment


class Matcher:
    """Matches batch after batch, and counts how often a class moves to another centroid within an epoch."""

    def __init__(self, tasks: Sequence[int], centroids: Sequence[int]) -> None:
        self._tasks, self._centroids = tasks, centroids
        self._latest = np.full(sum(tasks), -1)
        self._changes = self._chances = 0

    def __call__(self, similarities: NDArray[np.floating]) -> Indices:
        assignment = match(similarities, self._tasks, self._centroids)
        seen_again = (assignment >= 0) & (self._latest >= 0)
        self._chances += int(seen_again.sum())
        self._changes += int((seen_again & (assignment != self._latest)).sum())
        self._latest = np.where(assignment >= 0, assignment, self._latest)
        # No image of a healthy batch has an unmatched class; a NaN batch must reach the loss, which reports it.
        return assignment.clip(min=0)

    def epoch_stats(self) -> dict[str, float]:
        stats = {"matching_changes": self._changes / self._chances} if self._chances else {}
        self._latest[:], self._changes, self._chances = -1, 0, 0
        return stats


def matchable_batches(
    labels: Indices, tasks: Sequence[int], centroids: Sequence[int], rng: np.random.Generator, sizes: list[int]
) -> list[Indices]:
    """Batches drawn from no more of each task's classes than it has centroids, those classes drawn anew each time."""
    batches = []
    for size in sizes:
        allowed = [
            first + rng.permutation(end - first)[:count]
            for (first, end), count in zip(spans(tasks), centroids, strict=True)
        ]
        pool = np.flatnonzero(np.isin(labels, np.concatenate(allowed)))
        batches.append(np.resize(rng.permutation(pool), size))
    return batches
