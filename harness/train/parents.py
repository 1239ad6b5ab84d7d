"""A stored stage, as the stage that is built on it reads it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from harness.data.dataset import Indices
from harness.errors import HarnessError
from harness.spec.run import Run
from harness.store import DamagedError, StepResult, Store
from harness.store.tensors import Tensors, checksum_of, read_tensors
from harness.train.weights import load_step, new_method


class StoredStage:
    def __init__(self, run: Run, store: Store, device: torch.device) -> None:
        self._key, self._folder, self._device = run.key, store.folder(run.key), device
        record = self._folder.record()
        # SLURM counts a dependency on a job that it has forgotten as met, so the store has the last word.
        self._steps = record.steps if record else []
        self.method = new_method(run, tuple(record.tasks) if record else ())
        self._memory: Indices = np.empty(0, dtype=np.int64)

    def result(self, step: int) -> StepResult:
        if step > len(self._steps):
            raise HarnessError(f"This run needs step {step} of {self._key}, which has not been trained.")
        return self._steps[step - 1]

    def advance(self, step: int) -> Indices:
        """Loads the method as `step` left it. Returns the exemplars that the step was trained with."""
        self.result(step)
        with self._explaining_damage():
            if len(self.method.tasks) < step - 1:
                self._memory = load_step(self._folder, self.method, step - 1, self._device)
            before, self._memory = self._memory, load_step(self._folder, self.method, step, self._device)
        return before

    def outputs(self, step: int) -> Tensors:
        expected = self.result(step).outputs
        with self._explaining_damage():
            outputs, _ = read_tensors(self._folder.outputs_file(step))
        if checksum_of(outputs) != expected:
            raise HarnessError(f"{self._key} was retrained while this run was reading it. Repeat the command.")
        return {name: tensor.to(self._device) for name, tensor in outputs.items()}

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            # Out of the way, so that the next plan finds it missing and offers to retrain.
            with suppress(OSError):
                error.path.replace(error.path.with_suffix(".damaged"))
            raise HarnessError(f"{error}. Restore it from a copy, or add --force to retrain {self._key}.") from error
