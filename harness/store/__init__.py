"""The only code that knows the files of a results folder. Only `tensors` imports torch."""

from harness.store.attempts import Attempt, Progress
from harness.store.files import DamagedError
from harness.store.folders import RunFolder, Store
from harness.store.record import Provenance, Record, StepResult

__all__ = ["Attempt", "DamagedError", "Progress", "Provenance", "Record", "RunFolder", "StepResult", "Store"]
