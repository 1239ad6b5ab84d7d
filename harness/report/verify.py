"""A verdict on each claim, from effects paired by class order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness.report.cells import Cell, paired
from harness.report.claims import CLAIMS, Claim, Evidence
from harness.report.document import Document, Grid, Row, Text
from harness.report.numbers import show_difference, show_effect
from harness.report.published import published
from harness.report.selection import Selection, Target
from harness.report.stats import Summary, summarise
from harness.report.view import View

VERDICTS = SUPPORTED, CONTRADICTED, UNDECIDED, NOT_RUN = ("supported", "contradicted", "undecided", "not run")
TOLERANCE = 1.0
"""How many points an absolute number may fall short and still count as reproduced."""

_LEGEND = (
    "Measured: mean [95% t interval] over n class orders, paired by seed and order. One order gives no verdict.",
    "A positive difference favours the claim. It is supported if its interval lies on the claimed side, and"
    " contradicted if it lies on the other.",
    "A claim of several parts shows its weakest. To contradict it, a part needs a Bonferroni-widened interval.",
    "An absolute number is judged at paper scale only: supported if the mean is at most a point short of it,"
    " and otherwise contradicted if the whole interval is short of it.",
)


@dataclass(frozen=True)
class Finding:
    claim: Claim
    place: str
    verdict: str = NOT_RUN
    caveat: str = ""
    published: float | None = None
    stated: str = ""
    doubt: str = ""
    effect: Summary | None = None
    part: str = ""
    command: str = ""


def findings(selection: Selection) -> tuple[View, list[Finding]]:
    selection.refuse_sweep()
    selection.check_keys(selection.sweep, (variant for claim in CLAIMS for variant in claim.variants))
    cases = [(claim, targets) for claim in CLAIMS for targets in _places(claim, selection)]
    wants = [(target, variant) for claim, targets in cases for target in targets for variant in claim.variants]
    view = View(selection, wants)
    return view, [_judge(view, claim, targets) for claim, targets in cases]


def verdict_on(effects: Mapping[str, Summary], above: float = 0.0) -> tuple[str, str]:
    """Whether every effect exceeds `above`, and the name of the one that decides it."""
    if any(effect.n < 2 for effect in effects.values()):
        return UNDECIDED, min(effects, key=lambda name: effects[name].mean)
    # Among many effects one is low by chance, so contradiction takes wider intervals. Support needs all, and does not.
    highs = {name: _bounds(effect, 1 - 0.05 / len(effects))[1] for name, effect in effects.items()}
    if min(highs.values()) < above:
        return CONTRADICTED, min(highs, key=highs.__getitem__)
    lows = {name: _bounds(effect)[0] for name, effect in effects.items()}
    return SUPPORTED if min(lows.values()) > above else UNDECIDED, min(lows, key=lows.__getitem__)


def _reaches(measured: Summary, goal: float, at_most: bool) -> str:
    if measured.n < 2:
        return UNDECIDED
    low, high = _bounds(measured)
    if (measured.mean - goal if at_most else goal - measured.mean) <= TOLERANCE:
        return SUPPORTED
    return UNDECIDED if low <= goal <= high else CONTRADICTED


def _bounds(effect: Summary, level: float = 0.95) -> tuple[float, float]:
    return effect.interval(level) or (-float("inf"), float("inf"))


def _places(claim: Claim, selection: Selection) -> list[list[Target]]:
    targets = selection.targets(claim.protocols)
    if not claim.across:
        return [[target] for target in targets]
    named = {target.name: target for target in targets}
    return [[named[name] for name in claim.protocols]] if named.keys() >= set(claim.protocols) else []


def _judge(view: View, claim: Claim, targets: Sequence[Target]) -> Finding:
    cells = [view.cell(target, variant) for target in targets for variant in claim.variants]
    groups = paired(cells)
    values = defaultdict(list)
    # A setting without effect, as gate.as_released on ImageNet, would hold a run against itself.
    for group in (group for group in groups if len({run.record.key for run in group}) == len(group)):
        evidence = Evidence([run.record for run in group], partial(view.details, group[0]))
        for name, value in claim.effects(evidence).items():
            values[name].append(value)
    effects = {name: effect for name, found in values.items() if (effect := summarise(found))}
    finding = _with_published(Finding(claim, " to ".join(target.name for target in targets)), targets)
    caveats = [f"{view.scale} scale"] * (view.scale != "paper") + ["validation"] * (view.split != "test")
    caveats += ["with --set"] * bool(view.selection.fixed.keys() - {"validate"})
    caveats += ["seeds of one order"] * (
        len({tuple(group[0].record.class_order) for group in groups}) == 1 < len(groups)
    )
    if claim.absolute and (finding.published is None or not view.comparable):
        caveat = "no published number here" if finding.published is None else "judged at paper scale only"
        command = _on_paper_protocol(view, claim, targets[0], "paper") if view.split == "test" else ""
        return replace(finding, effect=effects.get(""), caveat=caveat, command=command)
    if not effects:
        if groups:
            command = "" if targets[0].name in claim.protocols else _on_paper_protocol(view, claim, targets[0])
            return replace(finding, caveat="these runs cannot show it", command=command)
        caveat = "conflict" if any(cell.conflict for cell in cells) else "no pairs" * all(cell.runs for cell in cells)
        return replace(finding, caveat=caveat, command=_settle(view, cells, 0))
    if claim.absolute and finding.published is not None:
        verdict, part = _reaches(effects[""], finding.published, at_most=claim.metric is None), ""
    else:
        verdict, part = verdict_on(effects, claim.above)
    command = _settle(view, cells, effects[part].n) if verdict == UNDECIDED else ""
    return replace(
        finding, verdict=verdict, caveat=", ".join(caveats), effect=effects[part], part=part, command=command
    )


def _with_published(finding: Finding, targets: Sequence[Target]) -> Finding:
    claim = finding.claim
    stated = claim.stated if targets[0].name in claim.protocols else ""
    if not claim.metric:
        return replace(finding, published=float(stated) if stated and claim.absolute else None, stated=stated)
    found = [
        published(target.name, variant.published, claim.metric.name, claim.table)
        for target in targets
        for variant in claim.variants
    ]
    if len(known := [value for value in found if value]) < len(found):
        return replace(finding, stated=stated)
    signs = (-1, 1, 1, -1) if claim.across else (1, -1)
    total = sum(sign * float(value.value) for sign, value in zip(signs, known, strict=False))
    doubts = dict.fromkeys(value.doubt for value in known if value.doubt)
    doubt = " ".join(doubt for doubt in doubts if not any(doubt in other for other in doubts.keys() - {doubt}))
    return replace(finding, published=total, doubt=doubt)


def _settle(view: View, cells: Sequence[Cell], pairs: int) -> str:
    """Three orders, or two more where three or more leave it open."""
    seeds = 3 if pairs < 3 else pairs + 2
    lacking = [cell for cell in cells if not set(range(seeds)) <= cell.seeds]
    return " && ".join(view.commands(lacking, seeds=seeds))


def _on_paper_protocol(view: View, claim: Claim, target: Target, scale: str | None = None) -> str:
    if target.name not in claim.protocols:
        (target,) = view.selection.find(claim.protocols[0])
    return " && ".join(view.commands([Cell(target, variant) for variant in claim.variants], scale, seeds=3))


def verification(view: View, found: Sequence[Finding]) -> Document:
    counts = Counter(finding.verdict for finding in found)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    document = Document(f"The paper's claims ({view.description}): {tally}", legend=list(_LEGEND))
    commands = {command: str(n) for n, command in enumerate(dict.fromkeys(f.command for f in found if f.command), 1)}
    for first, controls in (("Claim", False), ("Control", True)):
        lines = [
            [*_line(document, finding), *[Text(commands.get(finding.command, ""))] * bool(commands)]
            for finding in found
            if (finding.claim.section == "control") == controls
        ]
        headings = ("Sec.", first, "Protocol", "Published", "Measured", "Verdict", *["Run"] * bool(commands))
        document.grids.append(Grid([("", heading) for heading in headings], lines, labels=len(headings)))
    document.data = [_row(view, finding) for finding in found]
    document.notes = view.notes() + ([] if any(finding.effect for finding in found) else view.elsewhere())
    if any(claim.across and all(finding.claim != claim for finding in found) for claim in CLAIMS):
        document.legend.append("A claim that compares two protocols is listed only when both are selected.")
    document.commands_title = "To settle a claim, run the command with its number:"
    document.commands = [f"{command}  # {number}" for command, number in commands.items()]
    return document


def _line(document: Document, finding: Finding) -> Iterator[Text]:
    claim, value = finding.claim, finding.published
    yield from map(Text, ("" if claim.section == "control" else claim.section, claim.text, finding.place))
    if finding.stated or value is None:
        yield Text(finding.stated or "-")
    else:
        yield Text(f"{value:.2f}" if claim.absolute else show_difference(value), mark=document.footnote(finding.doubt))
    yield Text(
        f"{show_effect(finding.effect, sign=not claim.absolute)} {finding.part}".strip() if finding.effect else ""
    )
    yield Text(finding.verdict + (f" ({finding.caveat})" if finding.caveat else ""))


def _row(view: View, finding: Finding) -> Row:
    effect = finding.effect
    low, high = (effect and effect.interval()) or (None, None)
    return {
        "section": finding.claim.section,
        "claim": finding.claim.text,
        "protocol": finding.place,
        "scale": view.scale,
        "split": view.split,
        "published": finding.stated if finding.published is None else finding.published,
        "measured": effect.mean if effect else None,
        "low": low,
        "high": high,
        "n": effect.n if effect else 0,
        "part": finding.part,
        "verdict": finding.verdict,
        "caveat": finding.caveat,
        "command": finding.command,
        "doubt": finding.doubt,
    }
