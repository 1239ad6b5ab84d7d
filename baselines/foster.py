"""FOSTER: feature boosting and compression (Wang et al., ECCV 2022)."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness.api import (
    Batch,
    Defaults,
    Key,
    Method,
    Outputs,
    Schedule,
    Setting,
    Setup,
    Step,
    Value,
    distillation,
    snapshot,
    widened,
)

TEMPERATURE = 2.0


def class_weights(counts: Tensor, beta: float) -> Tensor:
    """The inverse of each class's effective number of images, scaled to a mean of 1."""
    weights = (1 - beta) / (1 - beta ** counts.double())
    return (weights / weights.mean()).float()


def boosting_loss(joint: Tensor, alone: Tensor, old: Tensor, labels: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """From the logits of both branches, of the new branch alone, and of the previous step's model."""
    return {
        "classes": cross_entropy(joint / weights, labels),
        "enhancement": cross_entropy(alone, labels),
        "distillation": distillation(joint[:, : old.shape[1]], old, TEMPERATURE),
    }


def compression_loss(student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
    """Distillation towards the teacher's probabilities, multiplied by `weights` and renormalised."""
    return distillation(student, teacher + TEMPERATURE * weights.log(), TEMPERATURE)


def _published_betas(setting: Setting) -> tuple[float, float]:
    """β1 in the second step and in the last."""
    if setting.imagenet:
        return 0.97, 0.97
    if setting.base > setting.increment:
        return 0.94, 0.94
    return {20: (0.97, 0.94), 10: (0.98, 0.94)}.get(setting.increment, (0.96, 0.96))


class Foster(Method):
    """`network` and `head` are the student. From step 2 the teacher is `joint_head` on `old_branch` and `booster`."""

    replayable = True

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        batch_size, augment = (256, "autoaugment_imagenet") if setting.imagenet else (128, "autoaugment")
        base = Schedule(epochs=200, batch_size=batch_size, decay="cosine", augment=augment)
        first_beta, last_beta = _published_betas(setting)
        return {
            "backbone": "resnet18" if setting.imagenet else "resnet32",
            "base": base,
            "train": replace(base, epochs=170),
            "foster.first_beta": Key(first_beta, minimum=0, below=1),
            "foster.last_beta": Key(last_beta, minimum=0, below=1),
            "compress": replace(base, epochs=130, weight_decay=0.0),
            "foster.compress_beta": Key(0.97, minimum=0, below=1),
        }

    @classmethod
    def scaled(cls, setting: Setting) -> dict[str, Value]:
        """Thirty epochs are too few for AutoAugment and Cutout."""
        phases = ("base", "train", "compress") if setting.size == "small" else ()
        return {f"{phase}.augment": "origin" for phase in phases}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = self.backbone()

    def grow(self) -> None:
        dim, head = self.network.dim, self.head if self.old_classes else None
        if head is not None:
            self.old_branch, self.booster = copy.deepcopy(self.network), copy.deepcopy(self.network)
            self.joint_head = widened(head, 2 * dim, self.classes)
        self.head: nn.Linear = widened(head, dim, self.classes)

    def embed(self, images: Tensor) -> Tensor:
        branches = (self.old_branch, self.booster) if self.old_classes else (self.network,)
        return torch.cat([branch(images) for branch in branches], dim=1)

    def student(self, images: Tensor) -> Tensor:
        return self.head(self.network(images))  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Outputs:
        student = self.student(images)
        teacher = self.joint_head(self.embed(images)) if self.old_classes else student.clone()
        return {"student": student, "teacher": teacher}

    def learn(self, step: Step) -> None:
        if step.number == 1:
            step.fit("base", self, lambda batch: cross_entropy(self.student(batch.images), batch.labels))
        else:
            self.boost(step)
            self.compress(step)

    def boosting_beta(self, step: int) -> float:
        first, last = self.recipe["foster.first_beta"], self.recipe["foster.last_beta"]
        return float(np.linspace(first, last, len(self.setup.planned_tasks) - 1)[step - 2])

    def boost(self, step: Step) -> None:
        weights = class_weights(step.tensor(step.data.counts()), self.boosting_beta(step.number))
        own_head = nn.Linear(self.network.dim, self.classes)

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = self.booster(batch.images)
            joint = self.joint_head(torch.cat([batch.frozen, features], dim=1))
            return boosting_loss(joint, own_head(features), step.previous.head(batch.frozen), batch.labels, weights)

        step.fit("train", [self.booster, self.joint_head, own_head], loss, frozen=step.previous.network)

    def compress(self, step: Step) -> None:
        weights = class_weights(step.tensor(step.data.counts()), self.recipe["foster.compress_beta"])
        branches = step.previous.network, snapshot(self.booster)
        step.fit(
            "compress",
            [self.network, self.head],
            lambda batch: compression_loss(self.student(batch.images), batch.frozen, weights),
            frozen=lambda images: self.joint_head(torch.cat([branch(images) for branch in branches], dim=1)),
        )

    def parameter_count(self) -> int:
        return sum(parameter.numel() for part in (self.network, self.head) for parameter in part.parameters())

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        passes = {"base": 3} if step == 1 else {"train": 3 + 1, "compress": 3 + 2}
        return {phase: count * images * self.recipe[f"{phase}.epochs"] for phase, count in passes.items()}
