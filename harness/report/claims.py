"""The paper's claims, and the questions that the controls ask, each as something to measure per class order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import linear_regression
from typing import Any, NamedTuple

from harness.report.metrics import AVG, LAST, Metric, average_under, last_under
from harness.report.variants import AUGMENTED, CCGN, DER, MCTD, SUPERNET, Variant, centroids, plain, strategies, tuned
from harness.store import Record

B0 = ("cifar100_b0s5", "cifar100_b0s10", "cifar100_b0s20", "cifar100_b0s50")
B50 = ("cifar100_b50s2", "cifar100_b50s5", "cifar100_b50s10")
IMAGENET = ("imagenet100_b0s10", "imagenet1000_b0s10", "imagenet100_b50s10")
CURVES = ("cifar100_b0s10", "cifar100_b0s20", "cifar100_b50s5", "imagenet100_b0s10")
TEN_STEPS = ("cifar100_b0s10", "cifar100_b50s10")
ABLATIONS = ("cifar100_b0s10",)
LONGEST = ("cifar100_b0s50",)


class Evidence(NamedTuple):
    """One class order's runs of a claim's variants."""

    records: Sequence[Record]
    details: Callable[[], dict[str, Any]]
    """Those of the first run."""


Effects = Mapping[str, float | None]
"""A claim holds when each of its effects does. Most have one, without a name."""


@dataclass(frozen=True)
class Claim:
    section: str
    text: str
    variants: Sequence[Variant]
    effects: Callable[[Evidence], Effects]
    protocols: Sequence[str] = ABLATIONS
    metric: Metric | None = None
    """Where the effect is the first variant's metric less the second's, so that the tables give the published one."""
    table: str = ""
    stated: str = ""
    """The published effect on the claim's own protocols, where only the prose gives it."""
    above: float = 0.0
    """What the effects must exceed."""
    absolute: bool = False
    """A number to reach, not a difference: the published `metric`, or at most `stated`."""
    across: bool = False
    """Whether the evidence is the variants on both of two protocols."""


def _beats(section: str, text: str, first: Variant, second: Variant, metric: Metric = AVG, **more: Any) -> Claim:
    def effects(evidence: Evidence) -> Effects:
        return {"": _minus(*map(metric.of, evidence.records))}

    return Claim(section, f"{text} ({metric.label})", (first, second), effects, metric=metric, **more)


def _rule_beats(section: str, text: str, variant: Variant, first: Metric, second: Metric, **more: Any) -> Claim:
    def effects(evidence: Evidence) -> Effects:
        return {"": _minus(first.of(evidence.records[0]), second.of(evidence.records[0]))}

    return Claim(section, f"{text} ({first.label})", (variant,), effects, **more)


def _beats_self_gating(evidence: Evidence) -> Effects:
    gated, supernet = evidence.records
    return {"": _minus(AVG.of(gated), average_under("self_gated").of(supernet))}


def _minus(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def _gains(evidence: Evidence) -> dict[int, float]:
    """Step 1 is left out: with one branch, the gate has nothing to choose."""
    ours, der = evidence.records
    return {a.step: a.top1 - b.top1 for a, b in zip(ours.steps[1:], der.steps[1:], strict=True)}


def _gain_at_each_step(evidence: Evidence) -> Effects:
    return {f"step {step}": gain for step, gain in _gains(evidence).items()}


def _gain_slope(evidence: Evidence) -> Effects:
    gains = _gains(evidence)
    return {"": linear_regression(list(gains), list(gains.values())).slope if len(gains) > 1 else None}


def _gain_growth(evidence: Evidence) -> Effects:
    short_ours, short_der, long_ours, long_der = map(AVG.of, evidence.records)
    return {"": _minus(_minus(long_ours, long_der), _minus(short_ours, short_der))}


def _lead_of_randaugment(evidence: Evidence) -> Effects:
    last = {name: record.steps[-1].top1 for name, record in zip(AUGMENTED, evidence.records, strict=True)}
    best = last.pop("randaugment")
    return {f"over {name}": best - value for name, value in last.items()}


def _classes_sharing(evidence: Evidence) -> Effects:
    """How many classes have the same most frequent centroid, one of their own task's, as another class."""
    if not (confusion := evidence.details().get("confusion")):
        return {}
    class_tasks = [task for task, size in enumerate(evidence.records[0].tasks) for _ in range(size)]
    centroid_tasks = [task for task, size in enumerate(confusion["centroids"]) for _ in range(size)]
    nearest = [(task, row.index(max(row))) for task, row in zip(class_tasks, confusion["counts"], strict=False)]
    own = [centroid for task, centroid in nearest if centroid_tasks[centroid] == task]
    return {"": sum(own.count(centroid) > 1 for centroid in own)}


def _time_of_five(evidence: Evidence) -> Effects:
    timing = evidence.details().get("timing")
    if not timing or "5" not in timing["top_seconds"]:
        return {}
    return {"": 100 * timing["top_seconds"]["5"] / timing["supernet_seconds"]}


def _accuracy_of_five(evidence: Evidence) -> Effects:
    (record,) = evidence.records
    every = last_under(f"top={len(record.tasks)}")
    return {"": _minus(last_under("top=5").of(record), every.of(record))} if len(record.tasks) > 5 else {}


_FULL = strategies(True, True, True)
_STRONGER = {"train.augment": "randaugment"}
_ALL = (*B0, *B50, *IMAGENET)
_GROWTH = "The gain over DER grows with the number of steps (Avg top-1)"

CLAIMS = (
    Claim(
        "4.2",
        "MCTD reaches its published Avg top-1",
        (MCTD,),
        lambda evidence: {"": AVG.of(evidence.records[0])},
        _ALL,
        metric=AVG,
        absolute=True,
    ),
    _beats("4.2", "MCTD beats DER", MCTD, DER, protocols=_ALL),
    Claim("4.2", "MCTD beats DER at every step after the first (top-1)", (MCTD, DER), _gain_at_each_step, CURVES),
    Claim("4.2", "The gain over DER grows along a run (top-1 per step)", (MCTD, DER), _gain_slope, CURVES),
    Claim("4.2", _GROWTH, (MCTD, DER), _gain_growth, (B0[0], B0[-1]), metric=AVG, across=True),
    Claim("4.2", _GROWTH, (MCTD, DER), _gain_growth, (B50[0], B50[-1]), metric=AVG, across=True),
    _rule_beats("1", "The true task id beats all branches", SUPERNET, average_under("true_task"), AVG),
    _beats("3.1", "Per-branch heads beat DER's one head", SUPERNET, DER),
    Claim("4.4", "Classes of a task share a centroid (classes that do)", (MCTD,), _classes_sharing, above=1),
    _beats("4.3", "The gate beats its supernet", MCTD, SUPERNET),
    _beats("4.3", "The gate beats a supernet with RandAugment", tuned("mctd", _STRONGER), tuned("supernet", _STRONGER)),
    _beats("4.3", "RandAugment helps DER", tuned("der", _STRONGER), DER),
    _beats(
        "4.3",
        "Born-again does harm: that DER beats it",
        tuned("der", {**_STRONGER, "train.born_again": False}),
        tuned("der", {**_STRONGER, "train.born_again": True}),
    ),
    _beats("4.3", "The supernet beats a gate without DA, KD, LA", SUPERNET, strategies(False, False, False), LAST),
    _beats("4.3", "DA helps, beside LA", strategies(True, False, True), strategies(False, False, True)),
    _beats("4.3", "KD helps, beside DA and LA", _FULL, strategies(True, False, True)),
    _beats("4.3", "LA helps, beside DA and KD", _FULL, strategies(True, True, False)),
    _beats("4.3", "Many centroids beat one", MCTD, centroids(1), protocols=TEN_STEPS, stated="almost +1.5"),
    _beats("4.3", "Many centroids beat class prototypes", MCTD, centroids("class"), protocols=TEN_STEPS),
    Claim("4.3", "RandAugment is the best augmentation (Last top-1)", [*AUGMENTED.values()], _lead_of_randaugment),
    _rule_beats("4.3", "ζ = 1 does harm: ζ = 12 beats it", MCTD, last_under("zeta=12"), last_under("zeta=1")),
    Claim(
        "4.3", "Five branches take a tenth of the time (%)", (MCTD,), _time_of_five, LONGEST, stated="10", absolute=True
    ),
    Claim("4.3", "Five branches lose under a point (Last top-1)", (MCTD,), _accuracy_of_five, LONGEST, above=-1),
    _beats("4.3", "MCTD beats CCGN", MCTD, CCGN, protocols=TEN_STEPS, table="4"),
    _beats(
        "control",
        "Does matching beat a fixed assignment?",
        tuned("mctd", {"gate.matching": "hungarian"}),
        tuned("mctd", {"gate.matching": "fixed"}),
    ),
    Claim("control", "Does the gate beat self-gating? (Avg top-1)", (MCTD, SUPERNET), _beats_self_gating),
    _rule_beats("control", "Does gating beat a plain ensemble?", MCTD, AVG, average_under("ensemble")),
    _beats("control", "Does MCTD beat a balanced CCGN?", MCTD, tuned("ccgn", {"ccgn.balanced": True})),
    _beats("control", "Does the gate help a trained DER?", plain("der+gate"), DER),
    _beats(
        "control",
        "Do the release's two extra steps help?",
        tuned("mctd", {"gate.as_released": True}),
        tuned("mctd", {"gate.as_released": False}),
    ),
)
