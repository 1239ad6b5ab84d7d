"""MCTD's gate (Sec. 3.2 to 3.4): one more backbone, and a few centroids that describe each task."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness.api import (
    Batch,
    Defaults,
    HarnessError,
    Key,
    Method,
    Outputs,
    Recipe,
    Schedule,
    Setting,
    Setup,
    Step,
    class_means,
    distillation,
    widened,
)
from harness.mctd.inference import ZETA, task_maxima, weighted
from harness.mctd.matching import Matcher, matchable_batches
from harness.mctd.supernet import published_schedule

ZETA_GRID = (0.5, 1, 2, 4, 6, 8, 12, 16, 24, 32, 64)
TOP_GRID = (1, 2, 3, 4, 5, 10, 20, 30, 40)
RELEASED_STATISTICS_BATCH = 512


def top_grid(branches: int) -> list[int]:
    return [*(top for top in TOP_GRID if top < branches), branches]


class Gate(Method):
    parent = "supernet"
    readout_keys = frozenset({"gate.zeta", "gate.top_branches"})
    replayable = True
    prototypes: Tensor

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        supernet = published_schedule(setting)
        return {
            "gate": replace(supernet, batch_size=max(512, supernet.batch_size), augment="randaugment"),
            "gate.centroids": Key(setting.increment, ("class",), minimum=1, below=100 * setting.increment),
            "gate.matching": Key("hungarian", ("hungarian", "fixed")),
            "gate.distill": True,
            "gate.kd_temperature": Key(1.0, above=0),
            "gate.adjust": True,
            "gate.tau": Key(1.0, minimum=0),
            "gate.as_released": False,
            "gate.zeta": Key(ZETA, above=0),
            "gate.top_branches": Key("all", ("all",), minimum=1, kind=int),
        }

    @classmethod
    def unread(cls, recipe: Recipe, setting: Setting) -> Iterator[str]:
        if not recipe["gate.distill"]:
            yield "gate.kd_temperature"
        if not recipe["gate.adjust"]:
            yield "gate.tau"
        if recipe["gate.centroids"] == "class" or _one_centroid_per_task(recipe, setting):
            yield "gate.matching"
        if setting.imagenet:
            yield "gate.as_released"

    @classmethod
    def check(cls, recipe: Recipe, setting: Setting) -> None:
        if recipe["gate.matching"] == "fixed" and recipe["gate.centroids"] < setting.increment:
            raise HarnessError(f"gate.matching=fixed needs a centroid per class: gate.centroids={setting.increment}.")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = self.backbone()
        self.centroids = nn.Parameter(torch.empty(0, self.network.dim))
        self.aligner: nn.Linear | None = None
        self.by_prototypes = self.recipe["gate.centroids"] == "class"
        self.one_per_task = _one_centroid_per_task(self.recipe, setup.setting)

    @property
    def centroid_counts(self) -> list[int]:
        """K for each task so far: `gate.centroids` for a task of the usual size, and in proportion for others."""
        if self.one_per_task:
            return [1] * len(self.tasks)
        share = 1 if self.by_prototypes else self.recipe["gate.centroids"] / self.setup.setting.increment
        return [max(1, round(share * size)) for size in self.tasks]

    @property
    def descriptors(self) -> Tensor:
        return self.prototypes if self.by_prototypes else self.centroids

    def grow(self) -> None:
        dim = self.network.dim
        fresh = torch.randn(self.centroid_counts[-1], dim) / dim**0.5
        self.centroids = nn.Parameter(torch.cat([self.centroids.detach().cpu(), fresh]))
        if self.by_prototypes:
            self.register_buffer("prototypes", torch.zeros(self.classes, dim))
        if self.recipe["gate.distill"]:
            # The paper's "MLP" is one linear layer in the authors' code, and its bias starts afresh.
            self.aligner = widened(self.aligner, len(self.centroids), self.classes)
            nn.init.uniform_(self.aligner.bias, -(len(self.centroids) ** -0.5), len(self.centroids) ** -0.5)

    def embed(self, images: Tensor) -> Tensor:
        return self.network(images)  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Outputs:
        features = self.embed(images)
        outputs = {"similarities": features @ self.descriptors.T}
        if self.aligner is not None:
            outputs["class_logits"] = self.aligner(features @ self.centroids.T)
        return outputs

    def learn(self, step: Step) -> None:
        recipe, counts = self.recipe, self.centroid_counts
        centroid_prior, class_prior = self._log_priors(step)
        fixed = self._fixed_assignment(step)
        matcher = Matcher(self.tasks, counts)
        # The authors' code weighs the loss by classes/K. One centroid per task is a plain task classifier.
        weight = 1.0 if self.one_per_task else self.classes / len(self.centroids)
        # The release divides by the channel means in place of the standard deviations, for gate and teacher alike.
        contrast = step.tensor(np.divide(step.std, step.mean, dtype=np.float32))[:, None, None]

        def view(images: Tensor) -> Tensor:
            return images * contrast if recipe["gate.as_released"] else images

        def loss(batch: Batch) -> dict[str, Tensor]:
            """Eq. 9."""
            similarities = self.network(view(batch.images)) @ self.centroids.T
            assignment = fixed
            if assignment is None:
                # The dot product is linear, so a class's mean similarity is its prototype's (Eq. 2).
                assignment = batch.on_host(matcher, class_means(similarities.detach(), batch.labels, self.classes))
            terms = {"centroids": weight * cross_entropy(similarities + centroid_prior, assignment[batch.labels])}
            if self.aligner is not None:
                aligned = self.aligner(similarities) + class_prior
                # The authors' code has the usual factor λ², which Eq. 9 lacks.
                temperature = recipe["gate.kd_temperature"]
                terms["distillation"] = temperature**2 * distillation(aligned, batch.frozen, temperature)
            return terms

        schedule = Schedule.of(recipe, "gate")
        if self.setup.setting.imagenet and schedule.augment == "origin":
            schedule = replace(schedule, augment=published_schedule(self.setup.setting).augment)
        too_few_centroids = fixed is None and any(count < size for count, size in zip(counts, self.tasks, strict=True))
        step.fit(
            "gate",
            self,
            loss,
            schedule=schedule,
            frozen=(lambda images: step.parent(view(images))) if recipe["gate.distill"] else None,
            views=recipe["frozen.views"],
            sampler=partial(matchable_batches, step.data.labels, self.tasks, counts) if too_few_centroids else None,
            epoch_stats=matcher.epoch_stats,
        )
        if recipe["gate.as_released"]:
            self._move_statistics(step)
        if self.by_prototypes:
            features = step.apply(self.embed, step.data)
            self.prototypes.copy_(class_means(features, step.tensor(step.data.labels), self.classes))

    def _log_priors(self, step: Step) -> tuple[Tensor, Tensor]:
        """τ log π for each centroid (Eq. 10) and each class."""
        tau = self.recipe["gate.tau"] if self.recipe["gate.adjust"] else 0.0
        class_share = step.data.counts() / len(step.data)
        task_share = np.add.reduceat(class_share, np.cumsum([0, *self.tasks[:-1]]))
        centroid_share = np.repeat(task_share / self.centroid_counts, self.centroid_counts)
        return step.tensor(tau * np.log(centroid_share)).float(), step.tensor(tau * np.log(class_share)).float()

    def _fixed_assignment(self, step: Step) -> Tensor | None:
        """Each class's centroid, where that needs no matching."""
        if self.one_per_task:
            return step.tensor(np.repeat(np.arange(len(self.tasks)), self.tasks))
        if self.by_prototypes or self.recipe["gate.matching"] == "fixed":
            firsts = np.cumsum([0, *self.centroid_counts[:-1]])
            return step.tensor(
                np.concatenate([first + np.arange(n) for first, n in zip(firsts, self.tasks, strict=True)])
            )
        return None

    def _move_statistics(self, step: Step) -> None:
        """The release's pass of clean new images in training mode, which moves the BatchNorm statistics."""
        # CIFAR's files mix the classes, whereas the harness holds images sorted by class.
        images = step.new.shuffled(step.rng)
        if len(images) % RELEASED_STATISTICS_BATCH == 1:
            images = images[:-1]
        step.apply(self.network.train(), images, batch_size=RELEASED_STATISTICS_BATCH)
        self.network.eval()

    def task_scores(self, outputs: Outputs) -> Tensor:
        return task_maxima(outputs["similarities"], self.centroid_counts)

    @property
    def top_branches(self) -> int | None:
        return None if self.recipe["gate.top_branches"] == "all" else int(self.recipe["gate.top_branches"])

    def rules(self, outputs: Outputs, parent_outputs: Outputs) -> Iterator[tuple[str, Tensor]]:
        logits, zeta = parent_outputs["logits"], self.recipe["gate.zeta"]
        mix = partial(weighted, logits, self.task_scores(outputs), self.tasks)
        yield "logits", mix(zeta, self.top_branches)
        yield "ungated", logits
        yield from ((f"zeta={other}", mix(other, self.top_branches)) for other in ZETA_GRID)
        yield from ((f"top={top}", mix(zeta, top)) for top in top_grid(len(self.tasks)))
        if "class_logits" in outputs:
            yield "ensemble", (logits.softmax(dim=1) + outputs["class_logits"].softmax(dim=1)) / 2

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters()) + self.centroids.numel()

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        epochs = self.recipe["gate.epochs"]
        teacher = step * (self.recipe["frozen.views"] or epochs) if self.recipe["gate.distill"] else 0
        return {"gate": images * (3 * epochs + teacher)}


def _one_centroid_per_task(recipe: Recipe, setting: Setting) -> bool:
    """With one class per step, one centroid is the default, and a larger first task still gets its share."""
    return bool(recipe["gate.centroids"] == 1 and setting.increment > 1)
