"""The paper's Tables 1 to 5: measured values, published ones, and their difference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.errors import HarnessError
from harness.report.cells import common_seeds
from harness.report.document import Document, Grid, Row, Text
from harness.report.metrics import GATE_PARAMS, PARAMS, Metric
from harness.report.numbers import COMMON, common_columns, common_legend, show_difference, show_summary
from harness.report.published import Published, published
from harness.report.selection import Selection, Target
from harness.report.stats import Summary
from harness.report.studies import TABLES
from harness.report.variants import MCTD, Variant
from harness.report.view import View
from harness.spec.values import show_overrides


@dataclass(frozen=True)
class _Entry:
    protocol: str
    metric: Metric
    measured: Summary | None
    gap: str
    published: Published | None
    difference: float | None = None
    common: Summary | None = None
    """Over the seeds that all rows have."""

    @property
    def narrowed(self) -> bool:
        return bool(self.common and self.measured and self.common.n < self.measured.n)


def paper_table(number: str, selection: Selection) -> Document:
    name = f"table{number}"
    if not (study := TABLES.get(name)):
        raise HarnessError(f"Unknown table {number!r}. The paper has tables 1 to 5; `harness compare` makes others.")
    selection.refuse_sweep()
    chosen = selection.targets(())
    blocks = [
        (selection.targets(block.protocols), block.rows) for block in study.blocks_on([one.name for one in chosen])
    ]
    wants = [(target, variant) for targets, rows in blocks for target in targets for variant in rows]
    selection.check_keys(selection.sweep, (variant for _, variant in wants))
    view = View(selection, wants)
    elsewhere = f", here on {', '.join(target.name for target in chosen)}" if chosen else ""
    document = Document(f"Table {number}: {study.summary}{elsewhere} ({view.description})")
    for targets, rows in blocks:
        lines: list[list[Text]] = []
        common = {target: common_seeds(view.cell(target, row) for row in rows if row.runnable) for target in targets}
        for variant in rows:
            entries = [
                _entry(view, number, target, variant, metric, seeds)
                for target, seeds in common.items()
                for metric in study.metrics
            ]
            lines += _lines(document, variant, entries)
            document.data += [_row(view, number, variant, entry) for entry in entries]
        columns = [(target.name, metric.label) for target in targets for metric in study.metrics]
        document.grids.append(Grid([("", "Method"), ("", "Source"), *columns], lines, labels=2))
    document.legend = list(_legend(view, study.metrics, document.data))
    document.notes = view.notes()
    if not any(row["n"] for row in document.data):
        document.notes += view.elsewhere()
    document.commands = view.study_command(name, chosen)
    return document


def _entry(view: View, table: str, target: Target, variant: Variant, metric: Metric, seeds: frozenset[int]) -> _Entry:
    if metric == PARAMS and variant == MCTD:
        metric = GATE_PARAMS
    value = published(target.name, variant.published, metric.name, table) if view.split == "test" else None
    if not variant.runnable:
        return _Entry(target.name, metric, None, "published only", value)
    cell = view.cell(target, variant)
    measured = cell.summary(metric)
    difference = measured.mean - float(value.value) if measured and value and view.comparable else None
    gap = "" if measured else cell.gap
    return _Entry(target.name, metric, measured, gap, value, difference, cell.only(seeds).summary(metric))


def _lines(document: Document, variant: Variant, entries: Sequence[_Entry]) -> Iterator[list[Text]]:
    def measured(entry: _Entry) -> Text:
        if entry.measured:
            return Text(show_summary(entry.measured, entry.metric))
        return Text("" if entry.metric in (PARAMS, GATE_PARAMS) else entry.gap)

    def common(entry: _Entry) -> Text:
        return Text(show_summary(entry.common, entry.metric) if entry.common else "")

    def printed(entry: _Entry) -> Text:
        if not (value := entry.published):
            return Text("-")
        text = "+" * (entry.metric == GATE_PARAMS) + value.value + (f" ± {value.std}" if value.std else "")
        return Text(text, mark=document.footnote(value.doubt))

    def difference(entry: _Entry) -> Text:
        return Text("" if entry.difference is None else show_difference(entry.difference, entry.metric))

    for source, show, wanted in (
        ("measured", measured, variant.runnable),
        (COMMON, common, any(entry.narrowed for entry in entries)),
        ("published", printed, any(entry.published for entry in entries)),
        ("difference", difference, any(entry.difference is not None for entry in entries)),
    ):
        if wanted:
            yield [Text(variant.label), Text(source), *map(show, entries)]


def _row(view: View, table: str, variant: Variant, entry: _Entry) -> Row:
    measured, value = entry.measured, entry.published
    return {
        "table": table,
        "label": variant.label,
        "protocol": entry.protocol,
        "method": variant.method,
        "scale": view.scale,
        "split": view.split,
        "settings": show_overrides(view.settings(variant)),
        "metric": entry.metric.name,
        "mean": measured.mean if measured else None,
        "std": measured.std if measured else None,
        "n": measured.n if measured else 0,
        "gap": entry.gap,
        "published": value.value if value else None,
        "published_std": value.std if value else None,
        "difference": entry.difference,
        "doubt": value.doubt if value else None,
        **common_columns(entry.common),
    }


def _legend(view: View, metrics: Sequence[Metric], rows: Sequence[Row]) -> Iterator[str]:
    yield "Measured: mean ± standard deviation over n runs, in %. Avg is the mean over all steps, Last the final step."
    yield from common_legend(rows)
    if PARAMS in metrics:
        yield "#P: millions of parameters, mean over steps. MCTD's is its gate alone, on top of the supernet."
        yield "DER is Dynamically Expandable Representation."
    if any(row["published"] for row in rows):
        yield "Published: copied from the paper, not measured here."
        if not view.comparable:
            yield f"Published values are at paper scale, so {view.scale}-scale runs are not comparable with them."
