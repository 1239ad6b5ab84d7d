"""Writes that a crash or a full disk cannot leave half done."""

import os
from pathlib import Path
from uuid import uuid4

from harness.errors import HarnessError

PARTIAL_SUFFIX = ".partial"


class DamagedError(HarnessError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(path, str(reason))
        self.path = path

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged ({self.args[1]})"


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.{uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise HarnessError(f"Cannot write {path}: {error.strerror}. What was stored before is intact.") from error
    finally:
        if partial.exists():
            partial.unlink()
