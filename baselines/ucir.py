"""UCIR, also called LUCIR: Learning a Unified Classifier Incrementally via Rebalancing (Hou et al., CVPR 2019)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

from harness.api import Batch, Defaults, Key, Method, Outputs, Schedule, Setting, Setup, Step, class_means, fractions

from .nearest_mean import NearestMean


class CosineHead(nn.Module):
    """Cosines to one weight vector per class, of which only the newest task's train. Logits are `scale` times those."""

    def __init__(self) -> None:
        super().__init__()
        self.by_task = nn.ParameterList()
        self.scale = nn.Parameter(torch.ones(()))

    def add(self, classes: int, dim: int) -> None:
        self.by_task.requires_grad_(False)
        self.by_task.append(nn.Linear(dim, classes, bias=False).weight)

    @torch.no_grad()
    def imprint(self, features: Tensor, labels: Tensor) -> None:
        """Points each new class, numbered from 0, at its images, with the mean length of the old weights."""
        *old, new = self.by_task
        new.copy_(normalize(class_means(normalize(features), labels, len(new))) * torch.cat(old).norm(dim=1).mean())

    def forward(self, features: Tensor) -> Tensor:
        return normalize(features) @ normalize(torch.cat(list(self.by_task))).T


def margin_ranking(cosines: Tensor, labels: Tensor, old_classes: int, margin: float, negatives: int) -> Tensor:
    """Over the old classes' images, the mean hinge between the true class and each of the closest new classes."""
    new = cosines[:, old_classes:]
    closest = new.topk(min(negatives, new.shape[1]), dim=1).values
    hinges = (margin - cosines.gather(1, labels[:, None]) + closest).relu().mean(dim=1)
    is_old = labels < old_classes
    return (hinges * is_old).sum() / is_old.sum().clamp(min=1)


class Ucir(Method):
    replayable = True

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        train = Schedule(epochs=160, milestones=fractions(160, 80, 120))
        if setting.imagenet:
            train = Schedule(epochs=90, milestones=fractions(90, 30, 60), weight_decay=1e-4, augment="crop_flip")
        return {
            "backbone": "resnet18",
            "train": train,
            "ucir.less_forget": Key(10.0 if setting.imagenet else 5.0, minimum=0),
            "ucir.margin": Key(0.5, minimum=0),
            "ucir.negatives": Key(2, minimum=1),
        }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = self.backbone(last_relu=False)
        self.head = CosineHead()

    def grow(self) -> None:
        self.head.add(self.tasks[-1], self.network.dim)
        self.nearest_mean = NearestMean(self.classes, self.network.dim, self.setup.setting)

    def embed(self, images: Tensor) -> Tensor:
        return self.network(images)  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Outputs:
        features = self.embed(images)
        return {"head": self.head.scale * self.head(features), "nearest_mean": self.nearest_mean(features)}

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        features, recipe = self.embed(batch.images), self.recipe
        cosines = self.head(features)
        terms = {"classes": cross_entropy(self.head.scale * cosines, batch.labels)}
        if self.old_classes:
            weight = recipe["ucir.less_forget"] * (self.old_classes / self.tasks[-1]) ** 0.5
            terms["less_forget"] = weight * (1 - cosine_similarity(features, batch.frozen)).mean()
            terms["margin"] = margin_ranking(
                cosines, batch.labels, self.old_classes, recipe["ucir.margin"], recipe["ucir.negatives"]
            )
        return terms

    def learn(self, step: Step) -> None:
        if step.number > 1:
            self.head.imprint(step.apply(self.embed, step.new), step.tensor(step.new.labels - self.old_classes))
        step.fit("train", [self.network, self.head], self.loss, frozen=step.previous.embed if step.number > 1 else None)
        self.nearest_mean.measure(step, self.embed)
