"""PODNet: pooled outputs distillation, with a local similarity classifier (Douillard et al., ECCV 2020)."""

import math
import warnings
from dataclasses import replace

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor, nn
from torch.nn import functional as F

from harness.api import Batch, Defaults, Key, Method, Network, Outputs, Schedule, Setting, Setup, Step

from .nearest_mean import NearestMean

LARGEST_GRADIENT = 5.0


def class_scores(features: Tensor, proxies: Tensor) -> Tensor:
    """The local similarity classifier, on proxies of shape classes x proxies x width."""
    similarities = 2 * torch.einsum("nd,ckd->nck", F.normalize(features), F.normalize(proxies, dim=2)) - 2
    return (similarities.softmax(dim=2) * similarities).sum(dim=2)


def nca_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """As released: the margin cancels, there is no hinge, and the true class counts as 1 in the denominator."""
    shifted = logits - logits.amax(dim=1, keepdim=True)
    own = labels[:, None]
    return (shifted.scatter(1, own, 0.0).logsumexp(dim=1) - shifted.gather(1, own)[:, 0]).mean()


def pooled(maps: Tensor) -> Tensor:
    """A stage's squared output, summed over its width and over its height, as one unit vector."""
    energy = maps.square()
    return F.normalize(torch.cat([energy.sum(dim=3).flatten(1), energy.sum(dim=2).flatten(1)], dim=1))


def descriptors(network: Network, images: Tensor) -> dict[str, Tensor]:
    *stages, features = network(images, maps=True)
    return {f"stage{number}": pooled(maps) for number, maps in enumerate(stages, 1)} | {"features": features}


def pod_losses(student: Outputs, teacher: Outputs) -> dict[str, Tensor]:
    distances = [(student[name] - teacher[name]).norm(dim=1) for name in student if name != "features"]
    flat = 1 - F.cosine_similarity(student["features"], teacher["features"])
    return {"spatial": torch.stack(distances).mean(), "flat": flat.mean()}


def cluster_centres(features: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """The k-means centres of unit features. Too few distinct rows are repeated instead."""
    points = F.normalize(features).double().cpu().numpy()
    if len(distinct := np.unique(points, axis=0)) <= count:
        return torch.from_numpy(np.resize(distinct, (count, points.shape[1])))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # An emptied cluster keeps its centre.
        return torch.from_numpy(kmeans2(points, count, minit="++", seed=rng)[0])


class Podnet(Method):
    replayable = True

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        epochs, batch_size, lr, finetune_lr = (90, 64, 0.05, 0.01) if setting.imagenet else (160, 128, 0.1, 0.05)
        train = Schedule(epochs=epochs, batch_size=batch_size, lr=lr, decay="cosine")
        return {
            "backbone": "resnet18_podnet" if setting.imagenet else "resnet18",
            "podnet.proxies": Key(10, minimum=1),
            "train": train,
            "podnet.spatial": Key(8.0 if setting.imagenet else 3.0, minimum=0),
            "podnet.flat": Key(10.0 if setting.imagenet else 1.0, minimum=0),
            "finetune": replace(train, epochs=20, lr=finetune_lr, decay="step"),
        }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = self.backbone(stage_relu=False, last_relu=False)
        self.proxies = nn.ParameterList()
        """One tensor per task, so that the old ones can be frozen."""
        self.scale = nn.Parameter(torch.ones(()))

    def grow(self) -> None:
        dim = self.network.dim
        self.proxies.append(nn.Parameter(torch.randn(self.tasks[-1], self.recipe["podnet.proxies"], dim) / dim**0.5))
        self.nearest_mean = NearestMean(self.classes, dim, self.setup.setting)

    def embed(self, images: Tensor) -> Tensor:
        return self.network(images)  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Outputs:
        features = self.embed(images)
        return {"head": self.logits(features), "nearest_mean": self.nearest_mean(features)}

    def logits(self, features: Tensor) -> Tensor:
        return self.scale * class_scores(features, torch.cat(list(self.proxies)))

    def learn(self, step: Step) -> None:
        if step.number > 1:
            self.imprint(step)
        self.train_newest(step)
        if step.number > 1:
            self.scale.requires_grad_(False)
            step.fit(
                "finetune",
                self.proxies.requires_grad_(True),
                lambda batch: nca_loss(self.logits(batch.frozen), batch.labels),
                data=step.remember(),
                frozen=self.network,
                before_update=lambda: nn.utils.clip_grad_value_(self.proxies, LARGEST_GRADIENT),
            )
            self.scale.requires_grad_(True)
        self.nearest_mean.measure(step, self.embed)

    @torch.no_grad()
    def imprint(self, step: Step) -> None:
        """A new class's proxies start at the centres of its features, as long as the old ones are on average."""
        features, labels = step.apply(self.embed, step.new), step.tensor(step.new.labels)
        *old, new = self.proxies
        length = float(torch.cat(old).norm(dim=2).mean())
        for label, proxies in enumerate(new, self.old_classes):
            proxies.copy_(length * cluster_centres(features[labels == label], len(proxies), step.rng))

    def train_newest(self, step: Step) -> None:
        for old in list(self.proxies)[:-1]:
            old.requires_grad_(False)
        growth, parameters = math.sqrt(self.classes / self.tasks[-1]), list(self.parameters())

        def loss(batch: Batch) -> dict[str, Tensor]:
            if step.number == 1:
                return {"classes": nca_loss(self.logits(self.embed(batch.images)), batch.labels)}
            student = descriptors(self.network, batch.images)
            terms = {"classes": nca_loss(self.logits(student["features"]), batch.labels)}
            pod = pod_losses(student, batch.frozen)
            return terms | {name: growth * self.recipe[f"podnet.{name}"] * value for name, value in pod.items()}

        step.fit(
            "train",
            self,
            loss,
            frozen=(lambda images: descriptors(step.previous.network, images)) if step.number > 1 else None,
            before_update=lambda: nn.utils.clip_grad_value_(parameters, LARGEST_GRADIENT),
        )

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        work = super().work(step, images, exemplars)
        return work | {"finetune": self.recipe["finetune.epochs"] * exemplars} if step > 1 else work
