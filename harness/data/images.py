"""The images of one run: relabelled by order of arrival, cut to the scale, and handed out as opaque sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from harness.data.dataset import Dataset, Indices
from harness.errors import HarnessError

SMOKE_TRAIN, SMOKE_TEST, SMOKE_EXEMPLARS = 4, 2, 2
"""The most images per class at smoke scale."""


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Some images of one split. It holds no pixels: `Step.fit` and `Step.apply` supply those."""

    ids: Indices
    labels: Indices
    """Classes are numbered from 0 in order of arrival."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, positions: Indices | NDArray[np.bool_] | slice) -> "ImageSet":
        return ImageSet(self.ids[positions], self.labels[positions])

    def __add__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet(np.concatenate([self.ids, other.ids]), np.concatenate([self.labels, other.labels]))

    def counts(self) -> Indices:
        """Images per class, from class 0 to the highest present."""
        return np.bincount(self.labels)

    def ranks(self) -> Indices:
        """How many images of its class stand before each image."""
        order = np.argsort(self.labels, kind="stable")
        ranks = np.empty(len(self), dtype=np.int64)
        ranks[order] = np.arange(len(self)) - np.searchsorted(self.labels[order], self.labels[order])
        return ranks

    def first(self, per_class: int) -> "ImageSet":
        return self[self.ranks() < per_class]

    def shuffled(self, rng: np.random.Generator) -> "ImageSet":
        return self[rng.permutation(len(self))]

    def balanced(self, rng: np.random.Generator) -> "ImageSet":
        """A random subset with as many images of each class as the smallest class has."""
        return self.shuffled(rng).first(int(np.unique(self.labels, return_counts=True)[1].min()))

    def of_classes(self, start: int, stop: int) -> "ImageSet":
        return self[(self.labels >= start) & (self.labels < stop)]


def prepare(dataset: Dataset, *, smoke: bool, validate: float) -> Dataset:
    """The dataset as a run sees it. With `validate`, that share of each class's training images is the test set."""
    if validate:
        dataset = _held_out(dataset, validate)
    if smoke:
        train, test = _all(dataset.train.labels).first(SMOKE_TRAIN), _all(dataset.test.labels).first(SMOKE_TEST)
        dataset = replace(dataset, train=dataset.train.subset(train.ids), test=dataset.test.subset(test.ids))
    return dataset


def in_arrival_order(labels: Indices, order: Sequence[int]) -> ImageSet:
    return _all(np.argsort(order)[labels])


def _all(labels: Indices) -> ImageSet:
    return ImageSet(np.arange(len(labels)), labels)


def _held_out(dataset: Dataset, share: float) -> Dataset:
    # One fixed split, so that all methods and seeds are tuned on the same images.
    images = _all(dataset.train.labels).shuffled(np.random.default_rng(0))
    counts = images.counts()
    held_counts = np.maximum(1, np.round(share * counts))
    if (emptied := np.flatnonzero(held_counts >= counts)).size:
        raise HarnessError(f"validate={share} leaves class {dataset.classes[emptied[0]]!r} no training image.")
    held = images.ranks() < held_counts[images.labels]
    train, test = (dataset.train.subset(np.sort(images.ids[part])) for part in (~held, held))
    return replace(dataset, train=train, test=test)
