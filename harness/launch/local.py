"""Runs jobs on this machine."""

from collections.abc import Sequence

from harness.errors import HarnessError
from harness.plan import Job
from harness.progress import say
from harness.spec.run import RunKey
from harness.train.runner import run_job


def run_locally(jobs: Sequence[Job]) -> list[RunKey]:
    """Runs `jobs` in order, and returns those that failed or whose parent did."""
    failed: list[RunKey] = []
    for job in jobs:
        try:
            if job.run.parent and job.run.parent.key in failed:
                raise HarnessError(f"its {job.run.parent.method.name} failed")
            run_job(job)
        except (HarnessError, OSError) as error:
            say(str(job.run.key), f"failed: {error}")
            failed.append(job.run.key)
    return failed
