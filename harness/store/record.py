"""A run's record: all that a table needs, as plain JSON."""

import json
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, Self
from zlib import crc32

from harness.errors import HarnessError
from harness.spec.run import RunKey
from harness.spec.values import Value, show_overrides

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """Accuracies are percentages over the test images of all classes seen."""

    step: int
    classes: int
    top1: float
    top5: float
    task_top1: list[float]
    """Top-1 on each task's own test images, with all classes seen competing."""
    params_m: float
    """Millions of parameters used at inference, the parent stage's included."""
    own_params_m: float
    memory: int
    seconds: float
    """The parent stage's included."""
    own_seconds: float
    rules: dict[str, float] = field(default_factory=dict)
    """Top-1 under other inference rules, by name."""
    task_accuracy: float | None = None
    """How often a gate's first choice is the image's own task."""
    outputs: int = 0
    """A checksum of the test outputs. It tells two trainings apart, so that no gate is paired with the wrong one."""
    parent_outputs: int | None = None


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What trained the steps from `from_step` on."""

    from_step: int
    code: str
    commit: str | None
    packages: dict[str, str]
    hardware: str
    precision: str
    threads: int
    ranks: int
    started: str


@dataclass(frozen=True, kw_only=True)
class Record:
    protocol: str
    scale: str
    method: str
    overrides: dict[str, Value]
    seed: int
    recipe: dict[str, Value]
    unread: list[str] = field(default_factory=list)
    """Recipe keys that have no effect, given the other values."""
    identity: str
    data: str
    """The dataset's fingerprint."""
    protocol_fields: dict[str, Any]
    """The protocol file's keys, with a folder given by its name alone."""
    class_names: list[str]
    """In order of arrival."""
    class_order: list[int]
    tasks: list[int]
    """New classes in each step."""
    uid: str
    """Tells two trainings of one identity from two copies of one."""
    parent: RunKey | None = None
    notes: list[str] = field(default_factory=list)
    provenance: list[Provenance] = field(default_factory=list)
    steps: list[StepResult] = field(default_factory=list)

    @property
    def key(self) -> RunKey:
        return RunKey(self.protocol, self.scale, self.method, show_overrides(self.overrides), self.seed)

    @property
    def finished(self) -> bool:
        return len(self.steps) == len(self.tasks)

    @property
    def digests(self) -> set[str]:
        return {entry.code for entry in self.provenance}

    def average(self, metric: str = "top1") -> float | None:
        """The mean over all steps, the first included. An unfinished run has none."""
        return fmean(getattr(step, metric) for step in self.steps) if self.finished else None

    def to_json(self) -> str:
        return seal(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = unseal(text)
        fields["parent"] = fields["parent"] and RunKey(*fields["parent"])
        fields["provenance"] = [Provenance(**entry) for entry in fields["provenance"]]
        fields["steps"] = [StepResult(**entry) for entry in fields["steps"]]
        return cls(**fields)


def seal(fields: dict[str, Any]) -> str:
    """JSON with a format version and a checksum, one key a line."""
    sealed = {"format": FORMAT, **fields, "checksum": _checksum(json.loads(json.dumps(fields)))}
    lines = (f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in sealed.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def unseal(text: str | bytes) -> dict[str, Any]:
    """Raises ValueError for damaged text."""
    fields = json.loads(text)
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise ValueError("it has no format version")
    if (version := fields.pop("format")) > FORMAT:
        raise HarnessError(f"The store has format {version}, and this release reads up to {FORMAT}. Upgrade harness.")
    if fields.pop("checksum", None) != _checksum(fields):
        raise ValueError("its checksum does not match")
    return fields


def _checksum(fields: dict[str, Any]) -> int:
    return crc32(json.dumps(fields, sort_keys=True).encode())
