"""A phase's batches. Augmentation and frozen networks run over whole chunks, outside the inner loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.dataset import Indices
from harness.data.images import ImageSet
from harness.errors import HarnessError
from harness.spec.schedule import Schedule
from harness.train.feed import Feed, Function, Load, each, on_device
from harness.train.ranks import own_rank, rank_count
from harness.train.seeding import Place, generator

HostFunction = Callable[[NDArray[Any]], NDArray[Any]]
Sampler = Callable[[np.random.Generator, list[int]], list[Indices]]
"""From the sizes of an epoch's batches to the positions of each batch's images in the phase's set."""

SMALLEST_LAST_BATCH = 8
"""Fewer join the batch before. BatchNorm over two or three images gives gradients that can undo an epoch's learning."""


def call_on_host(function: HostFunction, tensor: Tensor) -> Tensor:
    return on_device(function(tensor.detach().cpu().numpy()), tensor.device)


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """Augmented and normalised."""
    labels: Tensor
    frozen: Any = None
    """What the phase's `frozen` function made of these very images."""
    share: float = 1.0
    """This rank's part of the global batch, relative to an even split."""
    on_host: Callable[[HostFunction, Tensor], Tensor] = field(default=call_on_host, repr=False)
    """Calls a NumPy function with a result of fixed shape, in a way that a CUDA graph can replay."""


class _Chunk(NamedTuple):
    epoch: int
    positions: Indices
    sizes: list[int]
    shares: list[float]
    rng: np.random.Generator


def batch_sizes(images: int, schedule: Schedule) -> list[int]:
    """An epoch's batches: at least one, and none so small that a rank's BatchNorm would see a single image."""
    smallest = 2 * rank_count()
    if rank_count() > 1 and min(images, schedule.batch_size) < smallest:
        raise HarnessError(f"A batch of {min(images, schedule.batch_size)} is too small for {rank_count()} ranks.")
    full, rest = divmod(images, schedule.batch_size)
    sizes = [schedule.batch_size] * full
    if not sizes or (rest >= max(smallest, SMALLEST_LAST_BATCH) and not schedule.drop_last):
        return [*sizes, rest]
    if not schedule.drop_last:
        sizes[-1] += rest
    return sizes


class Batches:
    def __init__(
        self,
        feed: Feed,
        data: ImageSet,
        schedule: Schedule,
        place: Place,
        frozen: Function | None,
        sampler: Sampler | None,
        views: int,
    ) -> None:
        self._feed, self._data, self._schedule, self._place = feed, data, schedule, place
        self._frozen, self._sampler = frozen, sampler or self._shuffle
        self._views = views
        self.sizes = batch_sizes(len(data), schedule)

    def from_epoch(self, first: int) -> Iterator[Batch]:
        """The batches of all epochs from `first`, as one stream, so that decoding never waits at an epoch's end."""
        feed, policy = self._feed, self._schedule.augment
        stored = self._stored_views()
        chunks, ahead = tee(chunk for epoch in range(first, self._schedule.epochs) for chunk in self._chunks(epoch))
        loads = (Load(self._data.ids[chunk.positions], chunk.rng, policy) for chunk in ahead)
        for chunk, images in zip(chunks, feed.images(loads), strict=True):
            labels = on_device(self._data.labels[chunk.positions], feed.device)
            frozen = self._frozen_outputs(chunk, images, stored)
            stop = 0
            for size, share in zip(chunk.sizes, chunk.shares, strict=True):
                rows = slice(stop, stop := stop + size)
                yield Batch(images[rows], labels[rows], each(lambda tensor: tensor[rows], frozen), share)  # noqa: B023

    def _shuffle(self, rng: np.random.Generator, sizes: list[int]) -> list[Indices]:
        return np.split(rng.permutation(len(self._data)), np.cumsum(sizes))[:-1]

    def _chunks(self, epoch: int) -> Iterator[_Chunk]:
        everyone = self._sampler(generator((*self._place, "order", epoch)), self.sizes)
        per_chunk = max(1, self._feed.chunk_size * rank_count() // self._schedule.batch_size)
        for start in range(0, len(everyone), per_chunk):
            batches = everyone[start : start + per_chunk]
            mine = [batch[own_rank() :: rank_count()] for batch in batches]
            shares = [len(part) * rank_count() / len(batch) for part, batch in zip(mine, batches, strict=True)]
            rng = generator((*self._place, "augment", epoch, start, own_rank()))
            yield _Chunk(epoch, np.concatenate(mine), [len(part) for part in mine], shares, rng)

    def _stored_views(self) -> Any:
        """The frozen outputs of a few augmented views of every image, view after view."""
        if not (self._frozen and self._views):
            return None
        ids = np.tile(self._data.ids, self._views)
        return self._feed.over(self._frozen, ids, generator((*self._place, "views")), self._schedule.augment)

    def _frozen_outputs(self, chunk: _Chunk, images: Tensor, stored: Any) -> Any:
        if stored is None:
            return self._feed.infer(self._frozen, images) if self._frozen else None
        views = chunk.rng.integers(self._views, size=len(chunk.positions))
        rows = on_device(views * len(self._data) + chunk.positions, self._feed.device)
        return each(lambda tensor: torch.index_select(tensor, 0, rows), stored)
