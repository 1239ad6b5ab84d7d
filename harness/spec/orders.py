"""Class orders. Entry k of an order is the dataset's label of the k-th class to arrive."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from harness.errors import HarnessError
from harness.spec.protocol import PROTOCOLS_FOLDER

_SEEDED = re.compile(r"seed(\d{1,9})")


@cache
def published_orders(dataset: str | Path) -> list[list[int]]:
    entries = json.loads((PROTOCOLS_FOLDER / "class_orders.json").read_text(encoding="utf-8"))
    return entries[dataset]["orders"] if dataset in entries else []


def is_order_file(choice: str) -> bool:
    return choice != "published" and not _SEEDED.fullmatch(choice)


def class_order(choice: str, dataset: str | Path, classes: Sequence[str], seed: int) -> tuple[int, ...]:
    """The order that the recipe value `choice` gives run number `seed`."""
    if choice == "published":
        orders = published_orders(dataset)
        if len(orders) == 1:
            return tuple(orders[0])
        return tuple(orders[seed]) if seed < len(orders) else _permutation(seed, len(classes))
    if fixed := _SEEDED.fullmatch(choice):
        return _permutation(int(fixed[1]), len(classes))
    return _read_order(Path(choice).expanduser(), classes)


def _permutation(seed: int, classes: int) -> tuple[int, ...]:
    from numpy.random import RandomState  # The legacy generator is PyCIL's, and NumPy will never change its output.

    return tuple(RandomState(seed).permutation(classes).tolist())


def _read_order(path: Path, classes: Sequence[str]) -> tuple[int, ...]:
    if not path.is_file():
        raise HarnessError(f"order must be 'published', a seed such as 'seed1993', or a file; {path} is no file.")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise HarnessError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    entries = _entries(text, classes)
    # Names come first: a dataset may call its classes "1", "2" and "10".
    for known in (classes, [str(label) for label in range(len(classes))]):
        if sorted(entries) == sorted(known):
            return tuple(map(known.index, entries))
    known = classes if set(entries) & set(classes) else known
    faults = {
        "unknown": [entry for entry in entries if entry not in known],
        "repeated": [entry for entry, count in Counter(entries).items() if count > 1],
        "missing": [name for name in known if name not in entries],
    }
    found = "; ".join(f"{fault}: {', '.join(names[:5])}" for fault, names in faults.items() if names)
    raise HarnessError(
        f"{path} must list each of the {len(classes)} classes once, by name or by label from 0 ({found})."
    )


def _entries(text: str, classes: Sequence[str]) -> list[str]:
    """One class a line, or a list as pasted from Python, JSON or a spreadsheet."""
    entries = []
    for line in map(str.strip, text.splitlines()):
        if line in classes:
            entries.append(line)
        elif not line.startswith("#"):
            for item in (item.strip(" \"'") for item in re.split(r"[,;\t\[\]]", line)):
                entries += [item] if item in classes else item.split()
    return entries
