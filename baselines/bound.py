"""The upper bound: at every step, a fresh network trained on all images of all classes so far."""

from torch import nn

from harness.api import Defaults, Schedule, Setting, Step

from .der import base_schedule
from .linear import LinearMethod


class Bound(LinearMethod):
    keeps = "everything"

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        keys = super().defaults(setting)
        assert isinstance(keys["train"], Schedule)
        return keys if setting.imagenet else keys | {"train": base_schedule(keys["train"])}

    def grow(self) -> None:
        self.network = self.backbone()
        self.head = nn.Linear(self.network.dim, self.classes)

    def learn(self, step: Step) -> None:
        self.train_network(step)

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        return {"train": 3 * self.recipe["train.epochs"] * images}
