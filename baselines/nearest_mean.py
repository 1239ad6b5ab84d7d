"""iCaRL's inference rule, the nearest mean of exemplars, which UCIR reports too."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from harness.api import Setting, Step, class_means


class NearestMean(nn.Module):
    """Scores features by their cosine to each class's mean. Between unit vectors, the largest is the nearest."""

    means: Tensor

    def __init__(self, classes: int, dim: int, setting: Setting) -> None:
        super().__init__()
        self.mirrored = setting.family != "digits"
        self.register_buffer("means", torch.zeros(classes, dim))

    def measure(self, step: Step, embed: Callable[[Tensor], Tensor]) -> None:
        """Averages the unit features of the exemplars that this step keeps, and of their mirror images."""

        def directions(images: Tensor) -> Tensor:
            upright = normalize(embed(images))
            return upright + normalize(embed(images.flip(-1))) if self.mirrored else upright

        exemplars = step.remember()
        means = class_means(step.apply(directions, exemplars), step.tensor(exemplars.labels), len(self.means))
        self.means.copy_(normalize(means))

    def forward(self, features: Tensor) -> Tensor:
        return normalize(features) @ self.means.T
