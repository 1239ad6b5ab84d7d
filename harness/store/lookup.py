"""Finding stored runs by what users call them."""

from collections.abc import Sequence
from pathlib import Path

from harness.errors import HarnessError, unknown
from harness.spec.recipe import SCALES
from harness.spec.run import RunKey
from harness.spec.values import Overrides, recorded
from harness.store.folders import RunFolder, Store
from harness.store.record import Record


def has_settings(record: Record, settings: Overrides) -> bool:
    """Whether `record` is the run that `settings` give. Keys that it does not read are ignored."""
    agrees = all(record.recipe[key] == recorded(key, value) for key, value in settings.items() if key in record.recipe)
    return agrees and record.overrides.keys() <= settings.keys()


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
