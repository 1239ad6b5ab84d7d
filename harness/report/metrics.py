"""The numbers that one finished run gives."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from harness.store import Record, StepResult


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    of: Callable[[Record], float | None]
    lower_is_better: bool = False


def forgetting(record: Record) -> list[float | None]:
    """After each step, the mean over the earlier tasks of their best earlier top-1 less their present one."""
    curve: list[float | None] = []
    best: list[float] = []
    for step in record.steps:
        earlier = list(zip(best, step.task_top1, strict=False))
        curve.append(fmean(peak - now for peak, now in earlier) if earlier else None)
        best = [*map(max, earlier), *step.task_top1[len(best) :]]
    return curve


def top1(step: StepResult, rule: str | None = None) -> float | None:
    return step.rules.get(rule) if rule else step.top1


def average_under(rule: str) -> Metric:
    def average(record: Record) -> float | None:
        values = [step.rules[rule] for step in record.steps if rule in step.rules]
        return fmean(values) if len(values) == len(record.tasks) else None

    return Metric(f"avg_top1 {rule}", "Avg top-1", average)


def last_under(rule: str) -> Metric:
    return Metric(f"last_top1 {rule}", "Last top-1", lambda record: record.steps[-1].rules.get(rule))


AVG = Metric("avg_top1", "Avg top-1", lambda record: record.average("top1"))
LAST = Metric("last_top1", "Last top-1", lambda record: record.steps[-1].top1)
AVG5 = Metric("avg_top5", "Avg top-5", lambda record: record.average("top5"))
LAST5 = Metric("last_top5", "Last top-5", lambda record: record.steps[-1].top5)
FORGETTING = Metric("last_forgetting_top1", "Last forgetting (top-1)", lambda record: forgetting(record)[-1], True)
PARAMS = Metric("params_m", "#P", lambda record: record.average("params_m"), True)
GATE_PARAMS = Metric("gate_params_m", "#P", lambda record: record.average("own_params_m"), True)
TIME = Metric("training_seconds", "Training time", lambda record: sum(step.seconds for step in record.steps), True)

CHOICES = {
    "avg": AVG,
    "last": LAST,
    "forgetting": FORGETTING,
    "params": PARAMS,
    "time": TIME,
    "avg5": AVG5,
    "last5": LAST5,
}
