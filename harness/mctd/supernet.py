"""MCTD's supernet (Sec. 3.1): DER's branches, each with a head that scores only its own task's classes."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from harness.api import Defaults, Outputs, Schedule, Setting, fractions
from harness.mctd.expansion import Expansion, expansion_keys
from harness.mctd.inference import ZETA, task_maxima, weighted


def published_schedule(setting: Setting) -> Schedule:
    """The supernet's schedule in the authors' code. The gate shares it, apart from batch size and augmentation."""
    schedule = Schedule(
        epochs=130, warmup=10 / 130, warmup_shape="tenth", milestones=fractions(130, 70, 110), drop_last=True
    )
    if not setting.imagenet:
        return schedule
    epochs, *drops = (120, 50, 70, 90) if setting.family == "imagenet100_b50" else (130, 40, 70, 100)
    return replace(
        schedule,
        epochs=epochs,
        warmup=5 / epochs,
        milestones=fractions(epochs, *drops),
        batch_size=1024 if setting.family == "imagenet1000" else 256,
        augment="jitter",
    )


class BranchHeads(nn.Module):
    """All branches' bias-free heads as one matrix, whose row c reads only the branch of class c's task."""

    owner: Tensor

    def __init__(self, tasks: tuple[int, ...], dim: int, old: "BranchHeads | None") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(sum(tasks), dim))
        owner = torch.repeat_interleave(torch.tensor(tasks))
        self.register_buffer("owner", (owner == torch.arange(len(tasks))[:, None]).float(), persistent=False)
        self.reset_parameters()
        if old is not None:
            self.weight.data[: len(old.weight)] = old.weight.data

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, features: Tensor) -> Tensor:
        # One product for all pairs of branch and class is faster than a small one per task.
        return (features @ self.weight.T * self.owner).sum(dim=1)


class Supernet(Expansion):
    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        backbone = {"imagenet100_b50": "resnet18_podnet", "imagenet1000": "resnet18_preact"}.get(setting.family)
        return {"backbone": backbone or "resnet18"} | expansion_keys(setting, published_schedule(setting))

    def grow_head(self) -> None:
        self.head = BranchHeads(self.tasks, self.branches.newest.dim, getattr(self, "head", None))

    def rules(self, outputs: Outputs, parent_outputs: Outputs) -> Iterator[tuple[str, Tensor]]:
        logits = outputs["logits"]
        yield "logits", logits
        # A control: Eq. 5-6 with the supernet's own largest logit in each task in place of a gate.
        yield "self_gated", weighted(logits, task_maxima(logits, self.tasks), self.tasks, ZETA)

    def chosen_logits(self, images: Tensor, chosen: Tensor) -> Tensor:
        """The logits of the tasks that `chosen` (images x tasks) marks, and 0 elsewhere. Other branches do not run."""
        logits = images.new_zeros(len(images), self.classes)
        rows_by_task = chosen.T.nonzero()[:, 1].split(chosen.sum(dim=0).tolist())
        heads = zip(rows_by_task, self.head.weight.split(self.tasks), logits.split(self.tasks, dim=1), strict=True)
        for task, (rows, weight, columns) in enumerate(heads):
            if len(rows):
                picked = images[rows].contiguous(memory_format=torch.channels_last)
                columns[rows] = self.branches.branch(task, picked) @ weight.T
        return logits
