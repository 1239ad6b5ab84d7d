"""The order in which jobs start, and what a failure means for the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.errors import HarnessError
from harness.plan import Job
from harness.spec.run import RunKey
from harness.store import Store
from harness.units import counted

MOST_CAUSES = 8
TAKEN = "taken"
"""In place of a cause: another command locked the job between its choice and its start."""


@dataclass
class Failures:
    causes: dict[RunKey, str] = field(default_factory=dict)
    skipped: set[RunKey] = field(default_factory=set)
    """Built on a job that failed."""

    def __contains__(self, key: RunKey) -> bool:
        return key in self.causes or key in self.skipped

    def check(self) -> None:
        """Raises one error that names each cause once."""
        by_cause: dict[str, list[RunKey]] = defaultdict(list)
        for key, cause in self.causes.items():
            by_cause[cause].append(key)
        lines = [
            f"{first}{f' and {len(more)} more' if more else ''} failed: {cause}"
            for cause, (first, *more) in by_cause.items()
        ]
        if not lines:
            return
        if len(lines) > MOST_CAUSES:
            lines[MOST_CAUSES:] = ["`harness status` lists the other failures."]
        if self.skipped:
            lines.append(f"{counted(len(self.skipped), 'job')} built on that did not start.")
        raise HarnessError("\n".join([*lines, "Finished work is kept, and the same command goes on from there."]))


class Graph:
    """Hands out jobs in their given order, each once its parent has finished."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.failures = Failures()
        self._waiting = {job.run.key: job for job in jobs}
        self._unfinished = set(self._waiting)

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def take(self) -> Job | None:
        ready = [
            job for job in self._waiting.values() if not (job.run.parent and job.run.parent.key in self._unfinished)
        ]
        if not ready:
            return None
        # A job that another command is training can only be waited for, so it goes last.
        free = (job for job in ready if not Store(job.results).folder(job.run.key).running_attempt())
        first_free = next(free, None)
        return replace(self._waiting.pop((first_free or ready[0]).run.key), waits=first_free is None)

    def finish(self, job: Job, error: str | None) -> None:
        if error == TAKEN:
            self._waiting[job.run.key] = job
            return
        self._unfinished.remove(job.run.key)
        if error is not None:
            self.failures.causes[job.run.key] = error
            for key, other in list(self._waiting.items()):
                if any(stage.key == job.run.key for stage in other.run.lineage()):
                    del self._waiting[key]
                    self._unfinished.remove(key)
                    self.failures.skipped.add(key)
