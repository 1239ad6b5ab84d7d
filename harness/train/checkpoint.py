"""The state inside a step.

A resumed run calls `learn` again from the step's start. Phases that had finished load their result instead of training,
and the one under way goes on from its last checkpointed epoch.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from harness.store.tensors import Tensors, prefixed, under
from harness.train.update import Update

CHECKPOINT_SECONDS = 60.0


@dataclass
class Checkpoint:
    save: Callable[[Tensors, dict[str, Any]], None]
    tensors: Tensors = field(default_factory=dict)
    note: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._last_save = time.monotonic()
        self._start = self._last_save - self.note.get("seconds", 0.0)
        self._epochs: dict[str, int] = self.note.get("epochs", {})
        self._interval = float(os.environ.get("HARNESS_CHECKPOINT_SECONDS", CHECKPOINT_SECONDS))

    @property
    def seconds(self) -> float:
        """The step's time so far, earlier attempts' kept work included."""
        return float(time.monotonic() - self._start)

    def restore(self, phase: str, trained: nn.Module, update: Update) -> int:
        """Loads what there is of `phase`, and returns how many of its epochs are done."""
        if phase in self._epochs:
            trained.load_state_dict(under(f"weights/{phase}", self.tensors))
            if phase == self.note["phase"]:
                update.load_state(under("optimizer", self.tensors), self.note["scaler"])
        return self._epochs.get(phase, 0)

    def epoch_done(self, phase: str, epochs: int, trained: nn.Module, update: Update, *, last: bool) -> None:
        due = time.monotonic() - self._last_save >= self._interval
        if due or last:
            self._epochs[phase] = epochs
            self.tensors |= prefixed(f"weights/{phase}", {k: v.clone() for k, v in trained.state_dict().items()})
        if due:
            optimizer, scaler = update.state()
            tensors = prefixed("weights", under("weights", self.tensors)) | prefixed("optimizer", optimizer)
            self.save(tensors, {"phase": phase, "epochs": self._epochs, "scaler": scaler, "seconds": self.seconds})
            self._last_save = time.monotonic()
