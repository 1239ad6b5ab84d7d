"""One backbone under one linear head: what fine-tuning, the bound, BiC and WA have in common."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness.api import Batch, Method, Setup, Step, distillation, widened


def mixed_loss(logits: Tensor, labels: Tensor, teacher: Tensor, temperature: float) -> dict[str, Tensor]:
    """(1 - λ) CE + λ KD over the teacher's classes, where λ is their share of all classes."""
    old_classes = teacher.shape[1]
    share = old_classes / logits.shape[1]
    return {
        "classes": (1 - share) * cross_entropy(logits, labels),
        "distillation": share * distillation(logits[:, :old_classes], teacher, temperature),
    }


class LinearMethod(Method):
    replayable = True
    biased_head: ClassVar[bool] = True
    head: nn.Linear

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = self.backbone()

    def grow(self) -> None:
        self.head = widened(getattr(self, "head", None), self.network.dim, self.classes, bias=self.biased_head)

    def embed(self, images: Tensor) -> Tensor:
        return self.network(images)  # type: ignore[no-any-return]

    def logits(self, images: Tensor) -> Tensor:
        """As they are trained, before any correction."""
        return self.head(self.network(images))  # type: ignore[no-any-return]

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images)

    def train_network(self, step: Step, kd_temperature: float | None = None, **options: Any) -> None:
        """Cross-entropy; with a temperature, from step 2, `mixed_loss` against the last step's predictions."""

        def loss(batch: Batch) -> dict[str, Tensor]:
            logits = self.logits(batch.images)
            if kd_temperature is None or step.number == 1:
                return {"classes": cross_entropy(logits, batch.labels)}
            return mixed_loss(logits, batch.labels, batch.frozen, kd_temperature)

        teacher = None if kd_temperature is None else step.previous
        step.fit("train", [self.network, self.head], loss, frozen=teacher, **options)
