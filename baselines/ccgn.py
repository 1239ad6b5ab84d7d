"""CCGN's task predictor (Abati et al., CVPR 2020) on the supernet, as in Table 4: one branch answers for each image."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness.api import Defaults, Key, Method, Outputs, Schedule, Setting, Setup, Step
from harness.mctd.gate import Gate
from harness.mctd.inference import per_class, top_tasks
from harness.mctd.supernet import published_schedule


class Ccgn(Method):
    parent = "supernet"
    replayable = True

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        gate = Gate.defaults(setting)["gate"]
        assert isinstance(gate, Schedule)
        return {
            "ccgn": replace(gate, augment=published_schedule(setting).augment),
            "ccgn.hidden": Key(64, minimum=1),
            "ccgn.balanced": False,
        }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.branch_dim = self.backbone().dim

    def grow(self) -> None:
        tasks, hidden = len(self.tasks), self.recipe["ccgn.hidden"]
        self.predictor = nn.Sequential(nn.Linear(tasks * self.branch_dim, hidden), nn.ReLU(), nn.Linear(hidden, tasks))

    def embed(self, images: Tensor) -> Tensor:
        """The supernet chooses the exemplars, so only estimates call this, for the cost of a pass through a branch."""
        return self.backbone().eval()(images)  # type: ignore[no-any-return]

    def forward(self, features: Tensor) -> Tensor:
        """Task scores, from the features of all the supernet's branches."""
        return self.predictor(features)  # type: ignore[no-any-return]

    def outputs(self, images: Tensor, parent: Any) -> Outputs:
        return {"tasks": self(parent.embed(images))}

    def learn(self, step: Step) -> None:
        if step.number == 1:
            return
        task_of_class = step.tensor(np.repeat(np.arange(step.number), self.tasks))
        step.fit(
            "ccgn",
            self.predictor,
            lambda batch: cross_entropy(self(batch.frozen), task_of_class[batch.labels]),
            data=step.data.balanced(step.rng) if self.recipe["ccgn.balanced"] else step.data,
            frozen=step.parent.embed,
            views=self.recipe["frozen.views"],
        )

    def task_scores(self, outputs: Outputs) -> Tensor:
        return outputs["tasks"]

    def rules(self, outputs: Outputs, parent_outputs: Outputs) -> Iterator[tuple[str, Tensor]]:
        chosen = per_class(top_tasks(self.task_scores(outputs), 1), self.tasks)
        yield "logits", parent_outputs["logits"].masked_fill(~chosen, -torch.inf)
        yield "ungated", parent_outputs["logits"]

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        if step == 1:
            return {}
        if self.recipe["ccgn.balanced"]:
            tasks = self.setup.planned_tasks[:step]
            images = exemplars // sum(tasks[:-1]) * sum(tasks)
        return {"ccgn": images * step * (self.recipe["frozen.views"] or self.recipe["ccgn.epochs"])}
