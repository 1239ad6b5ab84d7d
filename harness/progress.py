"""A job's progress: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping, Sequence
from itertools import takewhile

from tqdm import tqdm

from harness.store import Progress, StepResult
from harness.train.ranks import own_rank
from harness.units import duration

LINE_SECONDS = 30.0


def say(label: str, text: str) -> None:
    if own_rank() == 0:
        tqdm.write(f"{label}: {text}", file=sys.stderr)


class ProgressDisplay:
    def __init__(self, label: str, work: Sequence[Mapping[str, float]]) -> None:
        """`work` has each step's phases with their relative cost, up to the last step that will be trained."""
        self._label, self._work = label, work
        self._total = sum(sum(phases.values()) for phases in work) or 1.0
        self._first: tuple[float, float] | None = None
        self._last_line = time.monotonic()
        layout = "{percentage:3.0f}%|{bar:12}| {desc}"
        self._bar = tqdm(
            total=self._total,
            desc=label,
            bar_format=layout,
            disable=own_rank() > 0 or None,
            leave=False,
            dynamic_ncols=True,
        )

    def epoch(self, step: int, phase: str, epoch: int, epochs: int) -> Progress:
        phases, now = self._work[step - 1], time.monotonic()
        done = sum(sum(earlier.values()) for earlier in self._work[: step - 1])
        if phase in phases:
            done += sum(phases[name] for name in takewhile(phase.__ne__, phases)) + phases[phase] * epoch / epochs
        # The speed is taken from the first epoch's end, which leaves out start-up and what an earlier attempt did.
        self._first = first_time, first_done = self._first or (now, done)
        left = (self._total - done) * (now - first_time) / (done - first_done) if done > first_done else None
        text = "" if left is None else f"{duration(left)} left, "
        text += f"step {step}/{len(self._work)}, {phase} epoch {epoch}/{epochs}"
        # The label comes last, where a narrow terminal cuts.
        self._bar.set_description_str(f"{text}: {self._label}", refresh=False)
        self._bar.update(max(0.0, min(done, self._total) - self._bar.n))
        if self._bar.disable and now - self._last_line >= LINE_SECONDS:
            self.say(text)
        return Progress(step, phase, epoch, epochs, left)

    def step(self, result: StepResult) -> None:
        self.say(f"step {result.step}/{len(self._work)}, {result.classes} classes, top-1 {result.top1:.2f}%")

    def say(self, text: str) -> None:
        self._last_line = time.monotonic()
        say(self._label, text)

    def close(self) -> None:
        self._bar.close()
