"""How measured numbers are printed."""

from collections.abc import Callable, Iterator, Sequence

from harness.report.document import Row
from harness.report.metrics import GATE_PARAMS, PARAMS, TIME, Metric
from harness.report.stats import Summary

COMMON = "common seeds"


def common_columns(summary: Summary | None) -> dict[str, float | None]:
    """For CSV. They are filled in every row, so that a column can be compared as it stands."""
    return {f"common_{name}": getattr(summary, name, None) for name in ("mean", "std", "n")}


def common_legend(rows: Sequence[Row]) -> Iterator[str]:
    if any(row["n"] and row["common_n"] is None for row in rows):
        yield "Some columns have no seed that all their rows share, so those rows cannot be compared."
    if any(row["common_n"] not in (None, row["n"]) for row in rows):
        yield (
            "Common seeds: over only the seeds that all rows of the column have."
            " Class orders differ by more than most methods do, so compare rows on these."
        )


def show_summary(summary: Summary, metric: Metric) -> str:
    number, unit = _style(metric, summary.mean)
    if metric in (PARAMS, GATE_PARAMS):
        return "+" * (metric == GATE_PARAMS) + number(summary.mean)
    spread = "" if summary.std is None else f" ± {number(summary.std)}"
    return f"{number(summary.mean)}{spread}{unit} (n={summary.n})"


def show_effect(effect: Summary, metric: Metric | None = None, *, sign: bool = True) -> str:
    """A mean with its 95% interval."""
    number, unit = _style(metric, effect.mean)

    def show(value: float) -> str:
        return signed(number(value)) if sign else number(value)

    interval = effect.interval()
    bounds = f" [{show(interval[0])}, {show(interval[1])}]" if interval else ""
    return f"{show(effect.mean)}{bounds}{unit} (n={effect.n})"


def show_difference(value: float, metric: Metric | None = None) -> str:
    return signed(f"{value:.1f}" if metric in (PARAMS, GATE_PARAMS) else f"{value:.2f}")


def signed(number: str) -> str:
    return number.lstrip("-") if float(number) == 0 else number if number.startswith("-") else f"+{number}"


def _style(metric: Metric | None, size: float) -> tuple[Callable[[float], str], str]:
    if metric == TIME:
        seconds, unit = (3600, " h") if abs(size) >= 7200 else (60, " min") if abs(size) >= 120 else (1, " s")
        return lambda value: f"{value / seconds:.1f}", unit
    if metric in (PARAMS, GATE_PARAMS):
        return lambda value: f"{value:.1f}" if abs(size) >= 1 else f"{value:.3f}", ""
    return lambda value: f"{value:.2f}", ""
