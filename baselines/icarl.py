"""iCaRL: Incremental Classifier and Representation Learning (Rebuffi et al., CVPR 2017)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from harness.api import Batch, Defaults, Method, Outputs, Schedule, Setting, Setup, Step, fractions

from .nearest_mean import NearestMean

FEWEST_OUTPUTS = 100
"""The published learning rate suits a mean over this many outputs or more. A mean over ten would multiply it by ten."""


def sigmoid_loss(logits: Tensor, labels: Tensor, teacher: Tensor | None) -> Tensor:
    """Binary cross-entropy. Old classes' targets are the teacher's sigmoids, on exemplars too; the rest are one-hot."""
    images, outputs = logits.shape
    targets = one_hot(labels, outputs).to(logits.dtype)
    if teacher is not None:
        targets = torch.cat([teacher.sigmoid(), targets[:, teacher.shape[1] :]], dim=1)
    return binary_cross_entropy_with_logits(logits, targets, reduction="sum") / (images * max(outputs, FEWEST_OUTPUTS))


class Icarl(Method):
    replayable = True

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        epochs, *drops = (60, 20, 30, 40, 50) if setting.imagenet else (70, 49, 63)
        train = Schedule(
            epochs=epochs,
            lr=2.0,
            milestones=fractions(epochs, *drops),
            gamma=0.2,
            weight_decay=1e-5 if setting.imagenet else 2e-5,
            augment="crop_flip" if setting.imagenet else "origin",
        )
        return {"backbone": "resnet18", "train": train}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = self.backbone()
        # As in the release, classes still to come already have outputs, which learn to say no.
        self.head = nn.Linear(self.network.dim, sum(setup.planned_tasks))

    def grow(self) -> None:
        self.nearest_mean = NearestMean(self.classes, self.network.dim, self.setup.setting)

    def embed(self, images: Tensor) -> Tensor:
        return self.network(images)  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Outputs:
        features = self.embed(images)
        return {"nearest_mean": self.nearest_mean(features), "head": self.head(features)[:, : self.classes]}

    def learn(self, step: Step) -> None:
        def loss(batch: Batch) -> Tensor:
            return sigmoid_loss(self.head(self.embed(batch.images)), batch.labels, batch.frozen)

        teacher = (lambda images: step.previous(images)["head"]) if step.number > 1 else None
        step.fit("train", [self.network, self.head], loss, frozen=teacher)
        self.nearest_mean.measure(step, self.embed)
