"""A network that grows one branch per task."""

import copy
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from harness.train.network import Network, snapshot


class Branches(nn.ModuleList):
    """One backbone per step, of which only the newest trains.

    A finished branch never changes, so it is stored once, shared between copies, and run with BatchNorm folded in.
    """

    folds_itself = True

    def __init__(self) -> None:
        super().__init__()
        self._finished = 0
        self._folded: dict[tuple[int, torch.dtype, torch.device], Network] = {}

    @property
    def newest(self) -> Network:
        return cast(Network, self[-1])

    def add(self, first: Callable[[], Network]) -> None:
        """Appends a trainable copy of the newest branch, or `first()`."""
        self.freeze()
        self.append(copy.deepcopy(self.newest).requires_grad_(True) if len(self) else first())

    def freeze(self) -> None:
        """Finishes the newest branch."""
        if self._finished < len(self):
            self.newest.eval().requires_grad_(False)
            self._finished = len(self)

    def branch(self, index: int, images: Tensor) -> Tensor:
        """One branch's features."""
        network = cast(Network, self[index])
        if index < self._finished:
            key = (index, Network.precision, images.device)
            if key not in self._folded:
                self._folded[key] = snapshot(network)
            network = self._folded[key]
        features: Tensor = network(images)
        return features

    def forward(self, images: Tensor, count: int | None = None) -> Tensor:
        """The features of the first `count` branches, by default all: images x branches x width."""
        images = images.to(Network.precision)
        features = [self.branch(index, images) for index in range(len(self) if count is None else count)]
        return torch.stack(features, dim=1) if features else images.new_empty(len(images), 0, self.newest.dim).float()

    def old(self, images: Tensor) -> Tensor:
        return self.forward(images, len(self) - 1)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        if self._finished < len(self):
            self.newest.train(mode)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Branches":
        twin = Branches()
        twin.extend(branch if i < self._finished else copy.deepcopy(branch, memo) for i, branch in enumerate(self))
        twin._finished, twin._folded = self._finished, dict(self._folded)
        return twin
