"""Finding stored runs by what users call them."""

from collections.abc import Sequence
from pathlib import Path

from harness.errors import HarnessError, unknown
from harness.spec.recipe import SCALES
from harness.spec.run import RunKey
from harness.spec.schedule import Schedule
from harness.spec.values import Overrides, Value, recorded, show
from harness.store.folders import RunFolder, Store
from harness.store.record import Record

_MILESTONES = Schedule(epochs=1).keys("")[".milestones"]


def spelling(key: str, value: Value) -> str:
    """Values are compared as text, where true is not 1."""
    return show(_MILESTONES.check(key, value) if key.endswith(".milestones") else recorded(key, value))


def agrees(record: Record, settings: Overrides) -> bool:
    """Whether each of the settings that affects the run has that value in it."""
    read = (key for key in settings if key in record.recipe and key not in record.unread)
    return all(show(record.recipe[key]) == spelling(key, settings[key]) for key in read)


def has_settings(record: Record, settings: Overrides) -> bool:
    """Whether `record` is the run that `harness run` makes from exactly these settings."""
    return record.overrides.keys() <= settings.keys() and agrees(record, settings)


def with_descendants(keys: set[RunKey], records: Sequence[Record]) -> set[RunKey]:
    while children := {record.key for record in records if record.parent in keys} - keys:
        keys = keys | children
    return keys


def is_protocol(record: Record, name_or_file: str) -> bool:
    return record.protocol in (name_or_file, Path(name_or_file).stem)


def find_run(
    store: Store, protocol: str | None, method: str | None, scale: str | None, seed: int, wanted: Overrides
) -> tuple[RunFolder, Record]:
    """The one run so described. Left out, the method is MCTD or the only one, and the scale is the highest."""
    stored, damaged = store.read()
    keys = {key for _, record in stored for key in record.recipe}
    if stored and (strange := wanted.keys() - keys):
        raise unknown("recipe key", min(strange), keys)
    found = [
        (folder, record)
        for folder, record in stored
        if (not protocol or is_protocol(record, protocol))
        and (not method or record.method == Path(method).name)
        and scale in (None, record.scale)
        and record.seed == seed
        and has_settings(record, wanted)
        and wanted.keys() <= record.recipe.keys()
    ]
    found = [entry for entry in found if entry[1].method == "mctd"] or found
    found = [entry for entry in found if entry[1].steps] or found
    if len({(record.protocol, record.method) for _, record in found}) == 1:
        return max(found, key=lambda entry: SCALES.index(entry[1].scale))
    problem = "Several runs match; add --protocol or --method" if found else f"No run in {store.root} matches"
    lines = [f"  {record.key}" for _, record in (found or stored)[:12]] + [f"  {error}" for error in damaged]
    raise HarnessError(
        "\n".join([f"{problem}{'. It has' if lines and not found else ''}{':' if lines else '.'}", *lines])
    )
