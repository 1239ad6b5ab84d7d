"""A user's choice of methods, typed as METHOD[:KEY=VALUE,...][@LABEL]."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.errors import HarnessError, unknown
from harness.report.results import split
from harness.report.selection import Selection, refuse_lookalikes
from harness.report.variants import Variant, plain, tuned
from harness.spec.methods import METHODS
from harness.spec.values import Overrides, parse_settings, show_overrides

_ENTRY = re.compile(r"(?P<method>.+?\.py|[^:@]+)(?::(?P<settings>[^@]+))?(?:@(?P<label>.+))?", re.DOTALL)


def parse_entries(texts: Sequence[str], selection: Selection) -> list[Variant]:
    """The variants that `texts` name, or else every stored method."""
    if not texts:
        stored = selection.results.methods()
        return [plain(name) for name in (*(name for name in METHODS if name in stored), *sorted(stored - {*METHODS}))]
    variants: dict[str, Variant] = {}
    for variant in (variant for text in texts for variant in _parse(text, selection)):
        if variants.setdefault(variant.label, variant) != variant:
            raise HarnessError(f"Two different entries are labelled {variant.label!r}. Rename one with @LABEL.")
    refuse_lookalikes(variant.file for variant in variants.values() if variant.file)
    refuse_lookalikes(str(variant.settings["order"]) for variant in variants.values() if "order" in variant.settings)
    return list(variants.values())


def refuse_mixed_splits(variants: Sequence[Variant], selection: Selection) -> None:
    splits = {split({**settings, **variant.settings}) for variant in variants for settings in selection.sweep}
    if splits - {split(selection.fixed)}:
        raise HarnessError("Validation and test results cannot stand together. Give all one --set validate=SHARE.")


def swept(settings: Overrides, sweep: Sequence[Overrides]) -> Overrides:
    """Those of one combination's settings that vary in the sweep."""
    return {key: value for key, value in settings.items() if any(other[key] != value for other in sweep)}


def _parse(text: str, selection: Selection) -> list[Variant]:
    if not (match := _ENTRY.fullmatch(text)):
        raise HarnessError(f"An entry is METHOD[:KEY=VALUE,...][@LABEL], such as mine.py:alpha=0.3@Ours; got {text!r}.")
    typed = match["method"]
    method, known = Path(typed).name, {*METHODS, *selection.results.methods()}
    if method not in known and not (typed.endswith(".py") and Path(typed).expanduser().is_file()):
        raise unknown("method", typed, known)
    sweep = parse_settings(re.split(r"[,:\s]+(?=[\w.]+=)", match["settings"]) if match["settings"] else ())
    variants = []
    for settings in sweep:
        label = match["label"] and f"{match['label']} {show_overrides(swept(settings, sweep))}".strip()
        variants.append(replace(tuned(method, settings, label), file=typed))
    selection.check_keys(sweep, variants)
    return variants
