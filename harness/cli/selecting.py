"""The options by which a command picks any number of stored runs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import wraps
from pathlib import Path
from typing import Any

import click

from harness.cli import options
from harness.errors import HarnessError, unknown
from harness.spec.values import parse_settings
from harness.store import Record, RunFolder, Store
from harness.store.lookup import has_settings, is_protocol


@dataclass(frozen=True)
class StoredRuns:
    store: Store
    runs: list[tuple[RunFolder, Record]]


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` the stored runs that the options select: by default, all."""

    @options.protocols_option
    @options.methods_option
    @click.option("--scale", type=options.SCALE)
    @click.option("--seed", "seeds", type=click.IntRange(min=0), multiple=True, help="Repeatable.")
    @options.settings_option
    @options.results_option
    @wraps(command)
    def select(
        protocols: Sequence[str],
        methods: Sequence[str],
        scale: str | None,
        seeds: Sequence[int],
        settings: Sequence[str],
        results: Path,
        **others: Any,
    ) -> None:
        store, sweep = Store(results), parse_settings(settings)
        stored, damaged = store.read()
        for error in damaged:
            click.echo(f"{error}. Repeat its `harness run` to repair it.", err=True)
        names = {Path(method).name for method in methods}
        runs = [
            (folder, record)
            for folder, record in stored
            if (not protocols or any(_has_protocol(record, text) for text in protocols))
            and (not methods or record.method in names)
            and scale in (None, record.scale)
            and (not seeds or record.seed in seeds)
            and (not settings or any(has_settings(record, one) and one.keys() <= record.recipe.keys() for one in sweep))
        ]
        if stored and not runs:
            _refuse_misspelt([record for _, record in stored], protocols, names)
            raise HarnessError(f"No run in {results} matches. `harness status` lists them all.")
        if runs:
            command(StoredRuns(store, sorted(runs, key=lambda run: run[1].key)), **others)
        elif not damaged:
            click.echo(f"{results} holds no runs. Start one with `harness run`.")

    return select


def _has_protocol(record: Record, text: str) -> bool:
    return is_protocol(record, text) or fnmatchcase(record.protocol, text)


def _refuse_misspelt(records: Sequence[Record], protocols: Iterable[str], methods: Iterable[str]) -> None:
    for text in protocols:
        if not any(_has_protocol(record, text) for record in records):
            raise unknown("protocol in this store:", text, {record.protocol for record in records})
    for name in methods:
        if name not in (stored := {record.method for record in records}):
            raise unknown("method in this store:", name, stored)
