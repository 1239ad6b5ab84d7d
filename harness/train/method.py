"""What a method is. It owns its networks and losses; the harness owns data, memory and evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torch import Tensor, nn

from harness.data.dataset import Indices
from harness.data.herding import herd
from harness.spec.recipe import Defaults, Recipe, Setting
from harness.spec.schedule import Schedule, fractions
from harness.spec.values import Value
from harness.train.backbones import build_backbone
from harness.train.network import Network

if TYPE_CHECKING:
    from harness.train.step import Step

Outputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Setup:
    """What a method knows before it sees an image."""

    recipe: Recipe
    setting: Setting
    image_size: int
    planned_tasks: tuple[int, ...]
    """The number of new classes in every step of the protocol."""


class Method(nn.Module, ABC):
    """A class-incremental learner. Write `grow`, `learn`, `forward` and `embed`; the rest is optional.

    A resumed run calls `grow` once per finished step and then loads the `state_dict`. So `grow` creates all that
    outlasts a step, and `learn` only changes the values of parameters and buffers.
    """

    keeps: ClassVar[Literal["budget", "nothing", "everything"]] = "budget"
    """Which old images the harness keeps for it."""
    parent: ClassVar[str | None] = None
    """`supernet` or `der`, for a method that trains on top of that stored one, with its memory."""
    readout_keys: ClassVar[frozenset[str]] = frozenset()
    """Recipe keys that only `rules` reads, so that changing them trains nothing."""
    replayable: ClassVar[bool] = False
    """Promises that losses and update hooks run the same tensor operations on every batch of a phase, and that no
    Python value in them changes. They then replay as a CUDA graph."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.recipe = setup.recipe
        self.tasks: tuple[int, ...] = ()
        """The number of new classes in each step so far. The harness extends it just before `grow`."""

    @classmethod
    def defaults(cls, setting: Setting) -> Defaults:
        """The recipe keys, at paper scale. These are DER's backbone and schedule."""
        if not setting.imagenet:
            return {
                "backbone": "resnet18",
                "train": Schedule(epochs=170, warmup=10 / 170, milestones=fractions(170, 110, 130)),
            }
        epochs, *drops = (220, 80, 140, 180, 200) if setting.family == "imagenet100_b0" else (140, 50, 80, 100, 110)
        milestones = fractions(epochs, *drops)
        return {
            "backbone": "resnet18",
            "train": Schedule(
                epochs=epochs, batch_size=256, warmup=20 / epochs, milestones=milestones, augment="crop_flip"
            ),
        }

    @classmethod
    def scaled(cls, setting: Setting) -> dict[str, Value]:
        """Values to use where the harness's own shrinking of `defaults` does not suit `setting.size`."""
        return {}

    @classmethod
    def unread(cls, recipe: Recipe, setting: Setting) -> Iterable[str]:
        """Keys that have no effect under `recipe`. They are kept out of the run's identity and label."""
        return ()

    @classmethod
    def check(cls, recipe: Recipe, setting: Setting) -> None:
        """Raises HarnessError for values that cannot go together."""

    def backbone(self, **changes: Any) -> Network:
        """A fresh network of the recipe's kind. `last_relu=False` and `stage_relu=False` remove those ReLUs."""
        return build_backbone(self.recipe["backbone"], self.setup.image_size, **changes)

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        """For estimates only: each phase's cost in forward passes of one image through one backbone.

        `images` counts the step's training images, its `exemplars` included. A training pass costs three.
        """
        return {"train": self.recipe.get("train.epochs", 1) * images * (4 if step > 1 else 3)}

    @property
    def classes(self) -> int:
        return sum(self.tasks)

    @property
    def old_classes(self) -> int:
        return sum(self.tasks[:-1])

    @abstractmethod
    def grow(self) -> None:
        """Makes room for the newest task's classes."""

    @abstractmethod
    def learn(self, step: "Step") -> None:
        """Trains on one step's images, with one call of `step.fit` per phase."""

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor | Outputs:
        """A score for each class seen; or several, by the name of their inference rule, the tables' one first."""

    @abstractmethod
    def embed(self, images: Tensor) -> Tensor:
        """The features by which exemplars are chosen."""

    def rank_exemplars(self, features: Tensor, count: int) -> Indices:
        """`count` distinct rows of one class's features, the one to keep longest first."""
        return herd(features, count)

    def outputs(self, images: Tensor, parent: Any) -> Outputs:
        """What `forward` returns, by name. Override it if inference needs the networks of `parent`, the stored one."""
        outputs = self(images)
        return {"logits": outputs} if isinstance(outputs, Tensor) else outputs

    def rules(self, outputs: Outputs, parent_outputs: Outputs) -> Iterable[tuple[str, Tensor]]:
        """Class scores under each inference rule, the tables' one first, from what `forward` returned."""
        return outputs.items()

    def task_scores(self, outputs: Outputs) -> Tensor | None:
        """A gate's score for each task."""
        return None

    def parameter_count(self) -> int:
        """The parameters that inference uses."""
        return sum(parameter.numel() for parameter in self.parameters())


def add_task(method: Method) -> None:
    method.tasks = method.setup.planned_tasks[: len(method.tasks) + 1]
    method.grow()
