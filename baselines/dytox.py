"""DyTox: dynamic token expansion (Douillard et al., CVPR 2022), with one global memory and without MixUp."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.api import (
    Batch,
    Defaults,
    HarnessError,
    Indices,
    Key,
    Method,
    Recipe,
    Schedule,
    Setting,
    Setup,
    Step,
    Value,
    distillation,
    new_or_old,
)

from .convit import Decoder, Encoder, linear, small_normal


def _shape(width: int, heads: int, depth: int, grid: int) -> dict[str, Value]:
    return {"dytox.width": width, "dytox.heads": heads, "dytox.depth": depth, "dytox.grid": grid}


def _short_run(augment: str) -> dict[str, Value]:
    """In 30 epochs, the rates and regularisation meant for 500 would leave a transformer barely trained."""
    rates: dict[str, Value] = {"train.lr": 2e-3, "train.warmup": 0.1, "finetune.lr": 1e-3}
    return rates | {"dytox.repeats": 1, "train.augment": augment, "finetune.augment": augment}


_SIZES = {
    "small": _shape(144, 9, 3, 4) | _short_run("crop_flip"),
    "digits": _shape(64, 4, 2, 2) | _short_run("none"),
    "smoke": _shape(16, 4, 2, 4),
}


def binary_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0))


def incremental_loss(
    logits: Tensor, old: Tensor, divergence: Tensor, labels: Tensor, weight: float
) -> dict[str, Tensor]:
    """From the logits of the model, the previous model and the divergence head. Each term is a mean over elements."""
    old_classes = old.shape[1]
    share = old_classes / logits.shape[1]
    return {
        "classes": (1 - share) * binary_loss(logits, labels),
        "distillation": share * distillation(logits[:, :old_classes], old) / old_classes,
        "divergence": weight * binary_loss(divergence, new_or_old(labels, old_classes)),
    }


def repeated_batches(images: int, repeats: int, rng: np.random.Generator, sizes: list[int]) -> list[Indices]:
    """Repeated augmentation: an epoch of the usual length that shows fewer images, each several times in a row."""
    return np.split(rng.permutation(images).repeat(repeats), np.cumsum(sizes))[:-1]


def _head(width: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), linear(width, classes))


class Dytox(Method):
    replayable = True

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        constant = Schedule(epochs=20, batch_size=256, optimizer="adamw", weight_decay=1e-6, augment="randaugment")
        return {
            "dytox.width": Key(384, minimum=1),
            "dytox.heads": Key(12, minimum=1),
            "dytox.depth": Key(5, minimum=1),
            "dytox.grid": Key(14 if setting.imagenet else 8, minimum=1),
            "train": replace(
                constant, epochs=500, lr=2.5e-4, warmup=5 / 500, decay="cosine", final_lr=1e-5, drop_last=True
            ),
            "dytox.repeats": Key(3, minimum=1),
            "dytox.divergence": Key(0.1, minimum=0),
            "finetune": replace(constant, lr=2.5e-5),
        }

    @classmethod
    def scaled(cls, setting: Setting) -> dict[str, Value]:
        return _SIZES.get(setting.size, {})

    @classmethod
    def check(cls, recipe: Recipe, setting: Setting) -> None:
        width, heads = recipe["dytox.width"], recipe["dytox.heads"]
        if width % heads:
            raise HarnessError(f"dytox.width ({width}) must be a multiple of dytox.heads ({heads}).")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        grid, width, heads, depth = (self.recipe[f"dytox.{key}"] for key in ("grid", "width", "heads", "depth"))
        self.encoder = Encoder(setup.image_size, grid, width, heads, depth)
        self.decoder = Decoder(width, heads)
        self.heads = nn.ModuleList()

    def grow(self) -> None:
        self.decoder.tokens.append(small_normal(self.decoder.dim))
        self.heads.append(_head(self.decoder.dim, self.tasks[-1]))

    def classify(self, embeddings: Tensor) -> Tensor:
        """Each task's head reads that task's embedding alone."""
        return torch.cat([head(own) for head, own in zip(self.heads, embeddings.unbind(1), strict=True)], dim=1)

    def embed(self, images: Tensor) -> Tensor:
        return self.decoder(self.encoder(images)).flatten(1)  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.decoder(self.encoder(images)))

    def learn(self, step: Step) -> None:
        self.train_newest(step)
        if step.number > 1:
            step.fit(
                "finetune",
                [self.decoder.requires_grad_(True), self.heads.requires_grad_(True)],
                lambda batch: binary_loss(self.classify(self.decoder(batch.frozen)), batch.labels),
                data=step.remember(),
                frozen=self.encoder,
            )

    def train_newest(self, step: Step) -> None:
        """Trains the shared blocks and the newest token and head."""
        for old in (*list(self.decoder.tokens)[:-1], *list(self.heads)[:-1]):
            old.requires_grad_(False)
        divergence_head = _head(self.decoder.dim, self.tasks[-1] + 1)

        def loss(batch: Batch) -> dict[str, Tensor]:
            embeddings = self.decoder(self.encoder(batch.images))
            logits = self.classify(embeddings)
            if step.number == 1:
                return {"classes": binary_loss(logits, batch.labels)}
            divergence = divergence_head(embeddings[:, -1])
            return incremental_loss(logits, batch.frozen, divergence, batch.labels, self.recipe["dytox.divergence"])

        step.fit(
            "train",
            [self, divergence_head] if step.number > 1 else self,
            loss,
            frozen=step.previous,
            sampler=partial(repeated_batches, len(step.data), self.recipe["dytox.repeats"]),
        )

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        # Against the encoder's blocks, the decoder projects every patch twice and runs one block per token.
        depth, patches = self.recipe["dytox.depth"], len(self.encoder.positions)
        encoder, decoder = depth * patches, patches / 6 + step
        first_step = encoder + patches / 6 + 1
        passes = (encoder + decoder) / first_step * (4 if step > 1 else 3)
        work = {"train": self.recipe["train.epochs"] * images * passes}
        if step > 1:
            work["finetune"] = self.recipe["finetune.epochs"] * exemplars * (encoder + 3 * decoder) / first_step
        return work
