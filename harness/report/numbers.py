"""How measured numbers are printed."""

from collections.abc import Callable

from harness.report.metrics import GATE_PARAMS, PARAMS, TIME, Metric
from harness.report.stats import Summary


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
