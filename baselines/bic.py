"""BiC: Large Scale Incremental Learning (Wu et al., CVPR 2019), which corrects the bias towards new classes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness.api import Batch, Defaults, ImageSet, Key, Schedule, Setting, Step, fractions

from .linear import LinearMethod


class BiasCorrection(nn.Module):
    """αz + β on the newest classes' logits."""

    def __init__(self, old_classes: int) -> None:
        super().__init__()
        self.old_classes = old_classes
        self.alpha, self.beta = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))

    def forward(self, logits: Tensor) -> Tensor:
        old, new = logits.tensor_split([self.old_classes], dim=1)
        return torch.cat([old, self.alpha * new + self.beta], dim=1)


def held_per_class(exemplars_per_class: int, share: float) -> int:
    # Rounded first, since 0.29 * 100 is just under 29.
    return max(1, int(round(share * exemplars_per_class, 6)))


def hold_out(data: ImageSet, share: float, rng: np.random.Generator) -> tuple[ImageSet, ImageSet]:
    """The images to train on, and equally many of each class to fit the correction on: `share` of the smallest."""
    data = data.shuffled(rng)
    held = data.ranks() < held_per_class(int(data.counts().min()), share)
    return data[~held], data[held]


class Bic(LinearMethod):
    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        drops = fractions(100, 30, 60, 80, 90)
        train = Schedule(epochs=250, milestones=fractions(250, 100, 150, 200), weight_decay=2e-4)
        if setting.imagenet:
            train = Schedule(epochs=100, batch_size=256, milestones=drops, weight_decay=1e-4, augment="crop_flip")
        return {
            "backbone": "resnet18_preact" if setting.imagenet else "resnet18",
            "train": train,
            "correction": replace(train, epochs=200, milestones=drops, weight_decay=0.0),
            "bic.held_out": Key(0.1, above=0, below=1),
            "bic.kd_temperature": Key(2.0, above=0),
            "bic.beta_penalty": Key(0.1, minimum=0),
            "bic.falling_decay": setting.imagenet,
        }

    def grow(self) -> None:
        super().grow()
        self.correction = BiasCorrection(self.old_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.correction(self.logits(images))  # type: ignore[no-any-return]

    def schedule(self, step: int) -> Schedule:
        schedule = Schedule.of(self.recipe, "train")
        factor = len(self.setup.planned_tasks) / step if self.recipe["bic.falling_decay"] else 1
        return replace(schedule, weight_decay=schedule.weight_decay * factor)

    def correction_loss(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "classes": cross_entropy(self.correction(batch.frozen), batch.labels),
            "beta": self.recipe["bic.beta_penalty"] * self.correction.beta**2 / 2,
        }

    def learn(self, step: Step) -> None:
        if step.number == 1:
            self.train_network(step, schedule=self.schedule(1))
            return
        train, held = hold_out(step.data, self.recipe["bic.held_out"], step.rng)
        self.train_network(step, self.recipe["bic.kd_temperature"], data=train, schedule=self.schedule(step.number))
        step.fit("correction", self.correction, self.correction_loss, data=held, frozen=self.logits)

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        if step == 1:
            return super().work(step, images, exemplars)
        tasks = self.setup.planned_tasks[:step]
        held = sum(tasks) * held_per_class(exemplars // sum(tasks[:-1]), self.recipe["bic.held_out"])
        return super().work(step, images - held, exemplars) | {"correction": held * self.recipe["correction.epochs"]}
