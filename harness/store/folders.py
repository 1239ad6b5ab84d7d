"""Where each run's files lie."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from harness.spec.run import RunKey, short_hash
from harness.store.attempts import Attempt, Lock, latest_attempt, record_failure
from harness.store.files import PARTIAL_SUFFIX, DamagedError, write_atomically
from harness.store.record import Record, seal, unseal

State = Literal["done", "running", "failed", "interrupted", "stopped", "not started"]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "record.json"

    @property
    def checkpoint_file(self) -> Path:
        """The state inside the step under way."""
        return self.path / "tensors" / "checkpoint.safetensors"

    def weights_file(self, step: int) -> Path:
        return self.path / "tensors" / f"weights-{step:03}.safetensors"

    def outputs_file(self, step: int) -> Path:
        """What the networks made of that step's test images."""
        return self.path / "tensors" / f"outputs-{step:03}.safetensors"

    def weights_steps(self) -> list[int]:
        return sorted(int(path.stem.partition("-")[2]) for path in self.path.glob("tensors/weights-*.safetensors"))

    def weights_files(self) -> list[Path]:
        """All tensors but the test outputs, which are small and let another ζ be scored."""
        return sorted(set(self.path.glob("tensors/*")) - set(self.path.glob("tensors/outputs-*")))

    @property
    def log_file(self) -> Path:
        return self.path / "attempts" / "log.txt"

    def record(self) -> Record | None:
        try:
            return Record.from_json(self.record_file.read_bytes())
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError) as error:
            raise DamagedError(self.record_file, error) from error

    def write_record(self, record: Record) -> None:
        write_atomically(self.record_file, record.to_json().encode())

    def details(self) -> dict[str, Any]:
        """What only figures need: class-centroid counts, t-SNE points and inference times."""
        path = self.path / "details.json"
        try:
            return unseal(path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError as error:
            raise DamagedError(path, error) from error

    def add_details(self, details: dict[str, Any]) -> None:
        with suppress(DamagedError):
            details = self.details() | details
        write_atomically(self.path / "details.json", seal(details).encode())

    def epochs(self) -> list[dict[str, Any]]:
        """Each epoch's step, phase, epoch (from 1), lr and mean loss terms, also while the run trains."""
        rows = {}
        with suppress(FileNotFoundError):
            for line in (self.path / "epochs.jsonl").read_bytes().splitlines():
                # A kill may tear a line, and the resumed run repeats the epochs since its checkpoint.
                with suppress(ValueError, TypeError, KeyError):
                    row = json.loads(line)
                    rows[row["step"], row["phase"], row["epoch"]] = row
        return list(rows.values())

    def add_epoch(self, row: dict[str, Any]) -> None:
        with (self.path / "epochs.jsonl").open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(row, separators=(",", ":")))

    def attempt(self) -> Attempt | None:
        return latest_attempt(self.path / "attempts")

    def running_attempt(self) -> Attempt | None:
        attempt = self.attempt()
        return attempt if attempt and attempt.state == "running" else None

    def record_failure(self, cause: str) -> None:
        record_failure(self.path / "attempts", cause)

    def lock(self) -> Lock | None:
        """The right to train this run, or None while a live process has it."""
        lock = Lock.take(self.path / "attempts")
        if lock:
            for leftover in self.path.glob(f"tensors/*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        return lock

    def state(self, record: Record) -> State:
        """`stopped` is a run that ended where `--steps` told it to."""
        attempt = self.attempt()
        if record.finished:
            return "done"
        if attempt is None or attempt.state == "ended":
            return "stopped" if record.steps else "not started"
        return attempt.state


@dataclass(frozen=True)
class Store:
    root: Path

    def folder(self, key: RunKey) -> RunFolder:
        # The hash keeps apart names that differ only in case or in characters that a file name cannot hold.
        name = f"{_slug(key.method)}-seed{key.seed}-{short_hash(key)[:10]}"
        return RunFolder(self.root / "runs" / f"{_slug(key.protocol)}-{key.scale}" / name)

    def folders(self) -> Iterator[RunFolder]:
        for path in sorted(self.root.glob("runs/*/*/record.json")):
            yield RunFolder(path.parent)

    def read(self) -> tuple[list[tuple[RunFolder, Record]], list[DamagedError]]:
        """Every intact record with its folder, and the damaged ones."""
        intact, damaged = [], []
        for folder in self.folders():
            try:
                if record := folder.record():
                    intact.append((folder, record))
            except DamagedError as error:
                damaged.append(error)
        return intact, damaged

    def set_aside(self, folder: RunFolder) -> Path:
        """Moves a run out of every table's sight. Nothing is deleted."""
        name = f"{folder.path.name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:4]}"
        target = self.root / "set-aside" / folder.path.parent.name / name
        target.parent.mkdir(parents=True, exist_ok=True)
        return folder.path.rename(target)


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text)[:60]
