"""WA: weight aligning (Zhao et al., CVPR 2020), as DER's authors ran it for their tables."""

import torch
from torch import Tensor, nn

from harness.api import Defaults, Key, Recipe, Schedule, Setting, Step, fractions

from .der import Der, base_schedule, step_schedule
from .linear import LinearMethod


class Wa(LinearMethod):
    biased_head = False
    alignment: Tensor
    """Each class's factor at inference: γ for the newest classes, and 1 for the others."""

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        keys = super().defaults(setting) | {"wa.kd_temperature": Key(2.0, above=0)}
        if setting.imagenet:
            drops = fractions(100, 30, 60, 80, 90)
            train = Schedule(epochs=100, batch_size=256, milestones=drops, weight_decay=1e-4, augment="crop_flip")
            return keys | {"train": train}
        assert isinstance(keys["train"], Schedule)
        return keys | {"base": base_schedule(keys["train"])} if setting.base > setting.increment else keys

    @classmethod
    def unread(cls, recipe: Recipe, setting: Setting) -> set[str]:
        return Der.unread(recipe, setting)

    def schedule(self, step: int) -> Schedule:
        return step_schedule(self.recipe, step)

    def grow(self) -> None:
        super().grow()
        nn.init.normal_(self.head.weight[self.old_classes :], std=self.network.dim**-0.5)
        self.register_buffer("alignment", torch.ones(self.classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images) * self.alignment

    def learn(self, step: Step) -> None:
        schedule = self.schedule(step.number)

        def restart_head(epoch: int) -> None:
            if 0 < epoch == schedule.warmup_epochs:
                self.head.reset_parameters()

        self.train_network(
            step,
            self.recipe["wa.kd_temperature"],
            schedule=schedule,
            before_epoch=restart_head,
            after_update=lambda: self.head.weight.clamp_(min=0),
        )
        if step.number > 1:
            self.align()

    def align(self) -> None:
        """γ: the mean length of the old classes' weights over that of the new classes'."""
        old, new = self.head.weight.detach().norm(dim=1).tensor_split([self.old_classes])
        self.alignment[self.old_classes :] = old.mean() / new.mean()

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        return {"train": self.schedule(step).epochs * images * (4 if step > 1 else 3)}
