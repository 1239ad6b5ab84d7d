"""The numbers that the paper and DER's authors published."""

import csv
from dataclasses import dataclass
from functools import cache

from harness.spec.protocol import PROTOCOLS_FOLDER


@dataclass(frozen=True)
class Published:
    value: str
    """As printed, with the paper's own number of digits."""
    std: str
    doubt: str


def published(protocol: str, row: str | None, metric: str, table: str = "") -> Published | None:
    """The value in `table`, or else in the first table that has one."""
    found = _values().get((protocol, row, metric), {})
    return found.get(table) or next(iter(found.values()), None)


def der_curve(protocol: str) -> list[dict[str, str]]:
    return [row for row in _read("der_curves.csv") if row["protocol"] == protocol]


@cache
def _values() -> dict[tuple[str, str | None, str], dict[str, Published]]:
    values: dict[tuple[str, str | None, str], dict[str, Published]] = {}
    for row in _read("published.csv"):
        tables = values.setdefault((row["protocol"], row["row"], row["metric"]), {})
        tables[row["table"]] = Published(row["value"], row["std"], row["doubt"])
    return values


@cache
def _read(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((PROTOCOLS_FOLDER / name).read_text(encoding="utf-8").splitlines()))
