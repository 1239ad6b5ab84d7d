"""Means, sample standard deviations and Student's t intervals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Summary:
    mean: float
    std: float | None
    """With n - 1 in the denominator. One value has none."""
    n: int

    def interval(self, level: float = 0.95) -> tuple[float, float] | None:
        if self.std is None:
            return None
        from scipy.special import stdtrit

        margin = float(stdtrit(self.n - 1, (1 + level) / 2)) * self.std / math.sqrt(self.n)
        return self.mean - margin, self.mean + margin


def summarise(values: Iterable[float | None]) -> Summary | None:
    # Rounded, so that the last bits of two equal accuracies cannot pass for an effect without spread.
    known = [round(value, 10) for value in values if value is not None]
    if not known:
        return None
    return Summary(fmean(known), stdev(known) if len(known) > 1 else None, len(known))
