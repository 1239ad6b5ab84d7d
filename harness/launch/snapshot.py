"""A copy of the code as it is at submission, so that later edits change no queued or requeued job."""

import os
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from harness.provenance import COMMIT_FILE, git_commit
from harness.spec.digest import method_files
from harness.spec.methods import MethodRef
from harness.spec.orders import is_order_file
from harness.spec.run import Run

# Three folders in a checkout; in a wheel the first holds the others.
_PACKAGES = ("harness", "harness.baselines", "harness.protocols")


class Snapshot:
    def __init__(self, folder: Path) -> None:
        """`folder` is to come first on the jobs' PYTHONPATH."""
        self._folder = folder
        self._copies: dict[Path, Path] = {}
        for name in _PACKAGES:
            source = Path(import_module(name).__path__[0])
            for parent, folders, files in os.walk(source):
                folders[:] = [child for child in folders if child != "__pycache__" and not child.startswith(".")]
                for file in (Path(parent, file) for file in files if not file.startswith(".")):
                    _copy(file, folder.joinpath(*name.split("."), file.relative_to(source)))
        (folder / "harness" / COMMIT_FILE).write_text(git_commit() or "", encoding="utf-8")

    def of(self, run: Run) -> Run:
        """`run`, reading copies of the user's own files."""
        order = Path(run.order).expanduser().absolute()
        return replace(
            run,
            method=self._method(run.method),
            order=str(self._keep(order, set())) if is_order_file(run.order) else run.order,
            parent=run.parent and self.of(run.parent),
        )

    def _method(self, method: MethodRef) -> MethodRef:
        if method.file is None:
            return method
        if method.file not in self._copies:
            # The others are built-in methods' files, which are already there.
            self._keep(method.file, {path for path in method_files(method) if path.is_relative_to(method.file.parent)})
        return replace(method, file=self._copies[method.file])

    def _keep(self, file: Path, neighbours: set[Path]) -> Path:
        if file not in self._copies:
            target = self._folder / "user-files" / str(len(self._copies))
            for path in {file, *neighbours}:
                _copy(path, target / path.relative_to(file.parent))
            self._copies[file] = target / file.name
        return self._copies[file]


def _copy(source: Path, target: Path) -> None:
    """Without the permissions, so that a copy of a read-only installation can be deleted."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
