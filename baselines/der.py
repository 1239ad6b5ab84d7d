"""DER: Dynamically Expandable Representation (Yan et al., CVPR 2021), without pruning.

This is not Dark Experience Replay, which other toolkits also call DER.
"""

from dataclasses import replace

from torch import Tensor, nn

from harness.api import Defaults, Method, Recipe, Schedule, Setting, fractions
from harness.mctd.expansion import Expansion, expansion_keys


class JointHead(nn.Linear):
    """One bias-free head on the features of all branches."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.flatten(1))


def _fan_in_normal(head: nn.Linear) -> nn.Linear:
    nn.init.normal_(head.weight, std=head.in_features**-0.5)
    return head


def base_schedule(train: Schedule) -> Schedule:
    """How DER trains a first step that is larger than the others."""
    return replace(train, epochs=200, warmup=0.0, milestones=fractions(200, 60, 120, 160))


def step_schedule(recipe: Recipe, step: int) -> Schedule:
    """`train.augment` holds for every step, so that it means the same as for the supernet."""
    if step == 1 and "base.epochs" in recipe:
        return replace(Schedule.of(recipe, "base"), augment=recipe["train.augment"])
    return Schedule.of(recipe, "train")


class Der(Expansion):
    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        train = Method.defaults(setting)["train"]
        assert isinstance(train, Schedule)
        backbone = "resnet18_stride1" if setting.family == "imagenet100_b50" else "resnet18_preact"
        keys = {"backbone": backbone if setting.imagenet else "resnet18"} | expansion_keys(setting, train)
        return keys | {"base": base_schedule(train)} if setting.base > setting.increment else keys

    @classmethod
    def unread(cls, recipe: Recipe, setting: Setting) -> set[str]:
        return recipe.keys() & {"base.augment"}

    def schedule(self, step: int) -> Schedule:
        return step_schedule(self.recipe, step)

    def grow_head(self) -> None:
        self.head = _fan_in_normal(JointHead(len(self.tasks) * self.branches.newest.dim, self.classes, bias=False))

    def auxiliary_head(self) -> nn.Linear:
        return _fan_in_normal(super().auxiliary_head())

    def before_epoch(self, epoch: int, auxiliary: nn.Linear) -> None:
        """Both heads start again after the warm-up, and keep their momentum."""
        if 0 < epoch == self.schedule(len(self.tasks)).warmup_epochs:
            self.head.reset_parameters()
            auxiliary.reset_parameters()
