"""What a method is handed at each step: the new classes, the memory, and the one training loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.data.images import ImageSet
from harness.errors import HarnessError
from harness.spec.schedule import Schedule
from harness.train.batches import Batch, Batches, Sampler
from harness.train.checkpoint import Checkpoint
from harness.train.feed import Feed, Function, Load, joined, on_device
from harness.train.graphs import ReplayedUpdate
from harness.train.method import Method
from harness.train.ranks import own_rank, rank_count, share_buffers
from harness.train.seeding import Place, generator, seed_globals
from harness.train.update import Hook, Loss, Update


@dataclass(frozen=True)
class StepContext:
    """The harness's side of a step, which a method has no need to touch."""

    method: Method
    feed: Feed
    place: Place
    quota: int
    checkpoint: Checkpoint
    log_epoch: Callable[[dict[str, Any], int], None]
    """Takes an epoch's row and the number of epochs in its phase."""


class Step:
    def __init__(
        self, context: StepContext, new: ImageSet, memory: ImageSet, previous: Method | None, parent: Method | None
    ) -> None:
        self._context = context
        self._previous, self._parent = previous, parent
        self._phases: set[str] = set()
        self._remembered: ImageSet | None = None
        self.number = len(context.method.tasks)
        """From 1."""
        self.new = new
        self.memory = memory
        """The old classes' exemplars; within a class, the one to keep longest first."""
        self.data = new + memory
        self.quota = context.quota
        """The exemplars that each class may keep after this step."""
        self.device = context.feed.device
        self.mean, self.std = context.feed.dataset.mean, context.feed.dataset.std
        """What the images were normalised with."""
        self.rng = generator((*context.place, "method"))
        """For `learn` itself. Losses and hooks draw from torch, which is seeded at each epoch."""

    @property
    def previous(self) -> Any:
        """The method as the last step left it, frozen. None in the first step."""
        return self._previous

    @property
    def parent(self) -> Any:
        """The stored method that `Method.parent` names, as this step left it."""
        return self._parent

    def tensor(self, array: Any) -> torch.Tensor:
        """An array, such as `step.data.labels`, on the device."""
        return on_device(np.array(array), self.device)

    def apply(self, function: Function, images: ImageSet, batch_size: int | None = None) -> Any:
        """`function` of the un-augmented images, without gradients, in order. Give `batch_size` only if it matters."""
        self._check_allowed(images)
        feed = self._context.feed
        if batch_size is None:
            return feed.apply(function, images)
        loads = (Load(images.ids[start : start + batch_size]) for start in range(0, len(images), batch_size))
        with torch.no_grad():
            return joined([function(batch) for batch in feed.images(loads)])

    def remember(self) -> ImageSet:
        """The memory as the next step will get it. Exemplars are chosen at the first call, or else after `learn`."""
        method = self._context.method
        if method.keeps != "budget":
            return self.data if method.keeps == "everything" else self.data[:0]
        if self._remembered is None:
            self._remembered = self.memory.first(self.quota)
            features = self.apply(method.embed, self.new)
            for label in range(method.old_classes, method.classes):
                members = np.flatnonzero(self.new.labels == label)
                count = min(self.quota, len(members))
                picks = np.asarray(method.rank_exemplars(features[self.tensor(members)], count))
                if len(picks) != count or len(set(members[picks].tolist())) != count:
                    raise HarnessError(f"rank_exemplars must return {count} distinct rows.")
                self._remembered += self.new[members[picks]]
        return self._remembered

    def fit(
        self,
        phase: str,
        modules: nn.Module | Sequence[nn.Module],
        loss: Loss,
        *,
        data: ImageSet | None = None,
        schedule: Schedule | None = None,
        frozen: Function | None = None,
        views: int = 0,
        sampler: Sampler | None = None,
        before_epoch: Callable[[int], object] | None = None,
        before_update: Hook | None = None,
        after_update: Hook | None = None,
        epoch_stats: Callable[[], Mapping[str, float]] | None = None,
    ) -> None:
        """Trains `modules`, which must hold all that the phase changes. The rest of the method stays in eval mode.

        Args:
            phase: A name, once per step. The recipe keys `<phase>.epochs` and so on are the default `schedule`.
            data: By default the new classes and the memory.
            frozen: A function of images that the phase does not change, such as a teacher. It runs on large chunks,
                and the loss finds its result in `batch.frozen`.
            views: Above 0, `frozen` runs only on that many views of each image, and each batch gets a random one.
            sampler: Replaces the uniform shuffle.
            before_update: Sees the gradients. Like `after_update`, it runs without recording any.
            epoch_stats: Numbers to log at each epoch's end.
        """
        context = self._context
        if phase in self._phases or "/" in phase:
            raise HarnessError(f"Phase {phase!r}: each call of fit in a step needs its own name, without a slash.")
        self._phases.add(phase)
        data = self.data if data is None else data
        self._check_allowed(data)
        schedule = schedule or Schedule.of(context.method.recipe, phase)
        place = (*context.place, phase)
        trained = place_on(nn.ModuleList([modules] if isinstance(modules, nn.Module) else modules), self.device)
        batches = Batches(context.feed, data, schedule, place, frozen, sampler, views)
        update = Update(trained, loss, schedule, self.device, before_update, after_update)
        first = context.checkpoint.restore(phase, trained, update)
        stream, run = batches.from_epoch(first), self._fastest(update, schedule, batches.sizes[0])

        trained.train()
        for epoch in range(first, schedule.epochs):
            if before_epoch:
                seed_globals((*place, epoch))
                before_epoch(epoch)
            seed_globals((*place, epoch, own_rank()))
            update.set_rate(rate := schedule.learning_rate(epoch))
            for batch in islice(stream, len(batches.sizes)):
                run(batch)
            losses = update.mean_losses(len(batches.sizes))
            if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
                raise HarnessError(
                    f"The loss term {broken[0]!r} became NaN or infinite in step {self.number}, phase {phase}, "
                    f"epoch {epoch + 1}. Try a lower learning rate, or --set precision=fp32."
                )
            row = {"step": self.number, "phase": phase, "epoch": epoch + 1, "lr": rate, "losses": losses}
            context.log_epoch(row | {"stats": dict(epoch_stats()) if epoch_stats else {}}, schedule.epochs)
            context.checkpoint.epoch_done(phase, epoch + 1, trained, update, last=epoch + 1 == schedule.epochs)
        trained.eval()
        update.finish()
        share_buffers(trained)
        seed_globals((*place, "done"))

    def _fastest(self, update: Update, schedule: Schedule, batch_size: int) -> Callable[[Batch], None]:
        method = self._context.method
        if self.device.type != "cuda" or not method.replayable or rank_count() > 1:
            return update
        # Compiling takes about as long as a whole run at the smaller sizes.
        compiled = method.setup.setting.size == "paper" and batch_size == schedule.batch_size
        return ReplayedUpdate(update, batch_size, compiled=compiled)

    def _check_allowed(self, images: ImageSet) -> None:
        if not len(images):
            raise HarnessError(f"The method asked for an empty set of images in step {self.number}.")
        if not np.isin(images.ids, self.data.ids).all():
            raise HarnessError("A method may use only the new classes' images and the memory.")


def place_on(module: nn.Module, device: torch.device) -> nn.Module:
    for part in module.modules():
        if isinstance(part, nn.Conv2d):
            part.weight.data = part.weight.data.contiguous(memory_format=torch.channels_last)
    return module.to(device)
