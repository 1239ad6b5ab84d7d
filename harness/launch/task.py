"""What runs inside a SLURM job. It loads torch late: a signal is fatal until submitit has unpickled the task."""

import os
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import submitit
from submitit.helpers import DelayedSubmission

from harness.errors import HarnessError
from harness.launch import QUIET_RANKS
from harness.plan import Job
from harness.store import Store
from harness.store.submissions import Batch

MOST_STALLS = 3
"""Time limits in a row that a job may reach without a new checkpoint."""


def warning_seconds(minutes: int) -> int:
    """How long before its limit a job is told to requeue itself. SLURM may do so up to a minute earlier."""
    return min(90, minutes * 10)


@dataclass
class Task:
    job: Job
    batch: Batch
    on_cpu: bool
    cpus: int
    minutes: int
    stalls: int = 0
    _start: tuple[float, object] = field(default=(0.0, None), init=False)

    def __call__(self) -> None:
        self._start = time.monotonic(), self._saved_work()
        place = submitit.JobEnvironment()
        if place.global_rank == 0:
            self.batch.clear_error(place.job_id)
        if place.num_tasks > 1:
            os.environ.setdefault(*QUIET_RANKS)
        if self.minutes < 10:
            os.environ.setdefault("HARNESS_CHECKPOINT_SECONDS", str(6 * self.minutes))
        from harness.launch.process import explain

        try:
            self._train(place)
        except Exception as error:
            self.batch.note_error(place.job_id, cause := explain(error, sys.stderr))
            sys.exit(f"Error: {cause}")

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this on SIGUSR2, and requeues what it returns. Training saves its own checkpoints."""
        began, saved_then = self._start
        stalls = self.stalls
        if self._saved_work() != saved_then:
            stalls = 0
        elif time.monotonic() - began >= 0.8 * 60 * self.minutes - 120:  # Any earlier, it is a pre-emption.
            stalls += 1
        if stalls >= MOST_STALLS:
            raise HarnessError(
                f"The job reached its time limit {stalls} times in a row without saving any work. "
                "Raise --time to well above an epoch."
            )
        return DelayedSubmission(replace(self, stalls=stalls))

    def _saved_work(self) -> object:
        folder = Store(self.job.results).folder(self.job.run.key)
        try:
            return folder.weights_steps(), folder.checkpoint_file.stat().st_mtime_ns
        except FileNotFoundError:
            return folder.weights_steps(), None

    def _train(self, place: submitit.JobEnvironment) -> None:
        import torch

        from harness.launch.process import join_ranks
        from harness.train.runner import run_job

        if not self.on_cpu and (found := torch.cuda.device_count() * torch.cuda.is_available()) < place.num_tasks:
            raise HarnessError(
                f"The job needs {place.num_tasks} of the GPUs on {place.hostname}, but torch {torch.__version__} can "
                f"use {found}. Check the partition, --setup and torch's CUDA build; --gpus 0 trains on CPUs."
            )
        if not os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(self.cpus)
        device = "cpu" if self.on_cpu else f"cuda:{place.local_rank}"
        if place.num_tasks > 1:
            start = f"{self.batch.name}-{place.job_id}-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
            join_ranks(device, place.global_rank, place.num_tasks, Path(tempfile.gettempdir(), f"harness-{start}"))
        run_job(replace(self.job, device=device))
        if place.num_tasks > 1:
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
