"""RPSNet: random path selection (Rajasegaran et al., NeurIPS 2019), choosing paths on held-out training images."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.api import (
    Batch,
    Defaults,
    ImageSet,
    Indices,
    Key,
    Method,
    Schedule,
    Setting,
    Setup,
    Step,
    Value,
    class_means,
    fractions,
)

from .path_network import UNITS, WIDTHS, PathNetwork

TEMPERATURE = 2.0
STEPS_PER_PATH = 2
SKIP_SHARE = 0.115
"""Of the first path's compute."""

_SIZES: dict[str, dict[str, Value]] = {
    "small": {"rpsnet.width": 16, "rpsnet.coarse": True, "rpsnet.candidates": 2},
    "digits": {"rpsnet.width": 8, "rpsnet.candidates": 2, "train.augment": "crop_flip"},
    "smoke": {"rpsnet.width": 2, "rpsnet.coarse": True, "rpsnet.candidates": 2},
}


def clamped_distillation(logits: Tensor, old: Tensor, labels: Tensor) -> Tensor:
    """KL towards logits that are the previous model's for old classes and one-hot for the rest, less negative terms."""
    one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
    target = torch.cat([old, one_hot[:, old.shape[1] :]], dim=1)
    log_student, log_target = (F.log_softmax(values / TEMPERATURE, dim=1) for values in (logits, target))
    return F.kl_div(log_student, log_target, reduction="none", log_target=True).clamp(min=0).sum(dim=1).mean()


def distillation_weight(step: int, rigidity: float) -> float:
    """φ."""
    late = step - 1 - STEPS_PER_PATH
    return rigidity * late if late > 0 else 1.0


def hold_out(images: ImageSet, share: float, rng: np.random.Generator) -> tuple[ImageSet, ImageSet]:
    """Images to train on, and `share` of each class to score on: at least one, but never a class's last."""
    images, counts = images.shuffled(rng), images.counts()
    held = images.ranks() < np.minimum(np.maximum(1, np.round(share * counts)), counts - 1)[images.labels]
    return images[~held], images[held]


def _paths_by(step: int) -> int:
    return (step - 1) // STEPS_PER_PATH + 1


def _starts_path(step: int) -> bool:
    return step > 1 and _paths_by(step) > _paths_by(step - 1)


class Rpsnet(Method):
    replayable = True
    counts: Tensor
    """The active units of each layer."""
    fresh: Tensor
    """Where the current path has a unit of its own, which is that layer's last active one. Only these train."""

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        return {
            "rpsnet.width": Key(64, minimum=1),
            "rpsnet.coarse": setting.imagenet,
            "train": Schedule(
                epochs=100,
                batch_size=64 if setting.imagenet else 128,
                optimizer="adam",
                lr=1e-3,
                weight_decay=0.0,
                milestones=fractions(100, 20, 40, 60, 80),
                gamma=0.5,
                augment="crop_flip" if setting.imagenet else "rotate10",
            ),
            "rpsnet.rigidity": Key(10.0 if setting.imagenet else 2.5, minimum=0),
            "rpsnet.candidates": Key(8, minimum=1),
            "rpsnet.held_out": Key(0.1, above=0, below=1),
        }

    @classmethod
    def scaled(cls, setting: Setting) -> dict[str, Value]:
        return _SIZES.get(setting.size, {})

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        first_kernel = 7 if setup.setting.imagenet else 3
        self.network = PathNetwork(self.recipe["rpsnet.width"], first_kernel, coarse=self.recipe["rpsnet.coarse"])
        self.head = nn.Linear(self.network.dim, sum(setup.planned_tasks))
        self.register_buffer("counts", torch.ones(len(WIDTHS), dtype=torch.int64))
        self.register_buffer("fresh", torch.ones(len(WIDTHS), dtype=torch.bool))

    def grow(self) -> None:
        for layer in self.network.layers:
            if len(layer.units) < min(_paths_by(len(self.tasks)), UNITS):
                layer.units.append(layer.new_unit())

    def embed(self, images: Tensor) -> Tensor:
        return self.network(images, counts=self.counts.tolist())  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.embed(images))[:, : self.classes]  # type: ignore[no-any-return]

    def rank_exemplars(self, features: Tensor, count: int) -> Indices:
        return torch.randperm(len(features))[:count].numpy()

    def learn(self, step: Step) -> None:
        if not _starts_path(step.number):
            self.train_path(step, "train", step.data)
            return
        data, held = hold_out(step.data, self.recipe["rpsnet.held_out"], step.rng)
        phases = self._candidate_phases()
        if len(phases) == 1 or not len(held):
            self.draw_path(step.rng)
            self.train_path(step, phases[0], step.data)
            return

        def trained(phase: str) -> Rpsnet:
            candidate = copy.deepcopy(self)
            candidate.draw_path(step.rng)
            candidate.train_path(step, phase, data)
            return candidate

        best = max(map(trained, phases), key=lambda candidate: candidate.balanced_accuracy(step, held))
        self.load_state_dict(best.state_dict())

    def _candidate_phases(self) -> list[str]:
        return [f"path{number + 1}" for number in range(self.recipe["rpsnet.candidates"])]

    def draw_path(self, rng: np.random.Generator) -> None:
        """One of the eight units of each layer. A unit that an earlier path has is shared, and stays frozen."""
        self.fresh.copy_(torch.from_numpy(rng.integers(UNITS, size=len(WIDTHS))) >= self.counts.cpu())
        self.counts += self.fresh
        for layer, count, fresh in zip(self.network.layers, self.counts.tolist(), self.fresh.tolist(), strict=True):
            if fresh:
                layer.units[count - 1].load_state_dict(layer.new_unit().state_dict())

    def train_path(self, step: Step, phase: str, data: ImageSet) -> None:
        counts, weight = self.counts.tolist(), distillation_weight(step.number, self.recipe["rpsnet.rigidity"])
        changing: list[nn.Module] = [self.head]
        for layer, count, fresh in zip(self.network.layers, counts, self.fresh.tolist(), strict=True):
            for number, unit in enumerate(layer.active(count), 1):
                trains = fresh and number == count
                unit.requires_grad_(trains)
                # A frozen unit's BatchNorm statistics go on moving, as in the release.
                changing.append(unit if trains else unit.norms)
            if layer.skip is not None:
                changing.append(layer.skip)

        def loss(batch: Batch) -> dict[str, Tensor]:
            logits = self.head(self.network(batch.images, counts=counts))
            terms = {"classes": F.cross_entropy(logits[:, : self.classes], batch.labels)}
            if step.number > 1:
                terms["distillation"] = weight * clamped_distillation(logits, batch.frozen, batch.labels)
            return terms

        step.fit(phase, changing, loss, data=data, schedule=Schedule.of(self.recipe, "train"), frozen=step.previous)

    def balanced_accuracy(self, step: Step, images: ImageSet) -> float:
        labels = step.tensor(images.labels)
        hits = step.apply(self, images).argmax(dim=1) == labels
        return float(class_means(hits[:, None].float(), labels, self.classes).nanmean())

    def parameter_count(self) -> int:
        layers = zip(self.network.layers, self.counts.tolist(), strict=True)
        parts = [part for layer, count in layers for part in (*layer.active(count), layer.skip) if part is not None]
        return sum(p.numel() for part in parts for p in part.parameters()) + self.classes * (self.network.dim + 1)

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        def expected_size(step: int) -> float:
            units = UNITS * (1 - (1 - 1 / UNITS) ** _paths_by(step))
            return SKIP_SHARE + (1 - SKIP_SHARE) * units if step else 0.0

        # Gradients pass through every active unit, but at most one path needs those of its weights.
        passes = self.recipe["train.epochs"] * images * (2 * expected_size(step) + 1 + expected_size(step - 1))
        if not _starts_path(step):
            return {"train": passes}
        phases = self._candidate_phases()
        return dict.fromkeys(phases, passes * (1 - self.recipe["rpsnet.held_out"] if len(phases) > 1 else 1))
