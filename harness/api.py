"""All that a method is written against, a built-in one or your own."""

from harness.data.dataset import Indices
from harness.data.images import ImageSet
from harness.errors import HarnessError
from harness.spec.recipe import Defaults, Recipe, Setting
from harness.spec.schedule import Schedule, fractions
from harness.spec.values import Key, Value
from harness.train.batches import Batch
from harness.train.branches import Branches
from harness.train.heads import class_means, distillation, new_or_old, widened
from harness.train.method import Method, Outputs, Setup
from harness.train.network import Network, snapshot
from harness.train.step import Step

__all__ = [
    "Batch",
    "Branches",
    "Defaults",
    "HarnessError",
    "ImageSet",
    "Indices",
    "Key",
    "Method",
    "Network",
    "Outputs",
    "Recipe",
    "Schedule",
    "Setting",
    "Setup",
    "Step",
    "Value",
    "class_means",
    "distillation",
    "fractions",
    "new_or_old",
    "snapshot",
    "widened",
]
