"""How DER and MCTD's supernet learn a step (Sec. 3.1 and 3.4). They differ in their heads and schedules."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness.api import (
    Batch,
    Branches,
    Defaults,
    Key,
    Method,
    Schedule,
    Setting,
    Setup,
    Step,
    Value,
    distillation,
    new_or_old,
    snapshot,
)


def expansion_keys(setting: Setting, train: Schedule) -> Defaults:
    return {
        "train": train,
        "train.born_again": False,
        "heads": Schedule(epochs=30, batch_size=train.batch_size, milestones="0.5", augment=train.augment),
        "heads.temperature": Key(1.0 if setting.imagenet else 5.0, above=0),
        "frozen.views": Key(0, minimum=0, below=65),
    }


class Expansion(Method):
    replayable = True
    head: Any
    """From features (images x branches x width) to logits. It has `reset_parameters`."""

    @classmethod
    def scaled(cls, setting: Setting) -> dict[str, Value]:
        """On the small network's features, CIFAR's temperature leaves the retrained heads underfitted."""
        return {"heads.temperature": 1.0} if setting.size == "small" else {}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.branches = Branches()

    @abstractmethod
    def grow_head(self) -> None: ...

    def auxiliary_head(self) -> nn.Linear:
        return nn.Linear(self.branches.newest.dim, self.tasks[-1] + 1, bias=False)

    def schedule(self, step: int) -> Schedule:
        return Schedule.of(self.recipe, "train")

    def before_epoch(self, epoch: int, auxiliary: nn.Linear) -> None:
        """A hook for DER."""

    def grow(self) -> None:
        self.branches.add(self.backbone)
        self.grow_head()

    def embed(self, images: Tensor) -> Tensor:
        return self.branches(images).flatten(1)  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.branches(images))  # type: ignore[no-any-return]

    def learn(self, step: Step) -> None:
        teacher = None
        if self.recipe["train.born_again"]:
            first = copy.deepcopy(self)
            first.train_branch(step, "teacher", None)
            first.retrain_head(step, "teacher_heads")
            teacher = first.logits_given_old()
        self.train_branch(step, "train", teacher)
        self.retrain_head(step, "heads")

    def train_branch(self, step: Step, phase: str, teacher: Callable[[Tensor, Tensor], Tensor] | None) -> None:
        """Eq. 7, plus from step 2 an auxiliary loss that tells the new classes from each other and from "old"."""
        branch, auxiliary = self.branches.newest, self.auxiliary_head()

        def frozen(images: Tensor) -> dict[str, Tensor]:
            old = self.branches.old(images)
            return {"old": old, "teacher": teacher(images, old)} if teacher else {"old": old}

        def loss(batch: Batch) -> dict[str, Tensor]:
            features = branch(batch.images)
            logits = self.head(torch.cat([batch.frozen["old"], features[:, None]], dim=1))
            terms = {"classes": cross_entropy(logits, batch.labels)}
            if step.number > 1:
                terms["auxiliary"] = cross_entropy(auxiliary(features), new_or_old(batch.labels, self.old_classes))
            if teacher:
                terms["distillation"] = distillation(logits, batch.frozen["teacher"])
            return terms

        step.fit(
            phase,
            [branch, self.head, auxiliary] if step.number > 1 else [branch, self.head],
            loss,
            schedule=self.schedule(step.number),
            frozen=frozen,
            views=self.recipe["frozen.views"],
            before_epoch=lambda epoch: self.before_epoch(epoch, auxiliary),
        )
        self.branches.freeze()

    def retrain_head(self, step: Step, phase: str) -> None:
        """Removes the bias towards the new classes: a fresh head, on a class-balanced subset."""
        if step.number == 1:
            return
        self.head.reset_parameters()
        step.fit(
            phase,
            self.head,
            lambda batch: cross_entropy(self.head(batch.frozen) / self.recipe["heads.temperature"], batch.labels),
            data=step.data.balanced(step.rng),
            schedule=Schedule.of(self.recipe, "heads"),
            frozen=self.branches,
            views=self.recipe["frozen.views"],
        )

    def logits_given_old(self) -> Callable[[Tensor, Tensor], Tensor]:
        """This model as a teacher that shares its pupil's old branches."""
        branch, head = snapshot(self.branches.newest), snapshot(self.head)
        return lambda images, old: head(torch.cat([old, branch(images)[:, None]], dim=1))

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        epochs, head_epochs, views = (
            self.schedule(step).epochs,
            self.recipe["heads.epochs"],
            self.recipe["frozen.views"],
        )
        old_classes = sum(self.setup.planned_tasks[: step - 1])
        balanced = exemplars * sum(self.setup.planned_tasks[:step]) / old_classes if old_classes else 0
        work = {
            "train": images * (3 * epochs + (step - 1) * (views or epochs)),
            "heads": balanced * step * (views or head_epochs),
        }
        if self.recipe["train.born_again"]:
            return {"teacher": work["train"], "teacher_heads": work["heads"]} | work
        return work
