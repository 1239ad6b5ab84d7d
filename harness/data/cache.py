"""Arrays that are slow to make, kept in the user's cache folder. Losing the cache costs only time."""

import hashlib
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

# Some file systems keep times this coarsely, so a second edit this soon after the first may leave no trace.
SETTLE_SECONDS = 2.0


def cache_folder() -> Path:
    if chosen := os.environ.get("HARNESS_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("mctd-harness", appauthor=False)


def cached(name: str, sources: Iterable[str | Path], build: Callable[[], Arrays]) -> Arrays:
    """What `build` returns, reused until one of `sources` changes. Each `name` keeps only its latest entry."""
    path = cache_folder() / "datasets" / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.npz"
    stamp, settled = _stamp(sources)
    with suppress(Exception):  # A damaged zip file can raise nearly anything.
        return _read(path, stamp)
    arrays = build()
    if settled:
        with suppress(OSError):
            _write(path, stamp, arrays)
    return arrays


def _stamp(sources: Iterable[str | Path]) -> tuple[bytes, bool]:
    """A digest of the sources' state and of the code that reads them, and whether they have stopped changing."""
    from PIL import __version__ as pillow_version

    digest = hashlib.sha256(pillow_version.encode())
    for module in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(module.read_bytes())
    now, settled = time.time(), True
    for source in sources:
        status = os.stat(source)  # noqa: PTH116 - a Path per file would double the time
        # The change time shows an edit even when a tool puts the modification time back.
        digest.update(os.fsencode(f"{source}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0"))
        if abs(now - status.st_ctime) < SETTLE_SECONDS or abs(now - status.st_mtime) < SETTLE_SECONDS:
            settled = False
    return digest.hexdigest().encode(), settled


def _comment(stamp: bytes, names: Iterable[str]) -> bytes:
    return stamp + " ".join(names).encode()


def _read(path: Path, stamp: bytes) -> Arrays:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        if archive.comment != _comment(stamp, archive.namelist()):
            raise LookupError("made from other sources")
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # The checksum is compared on reaching the end.
    return arrays


def _write(path: Path, stamp: bytes, arrays: Arrays) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            archive.comment = _comment(stamp, arrays)
            for name, array in arrays.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
