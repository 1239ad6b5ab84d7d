"""A reproducibility harness for class-incremental learning. Methods are written against `harness.api`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.predict import load_model
    from harness.report.frame import load_results

__all__ = ["load_model", "load_results"]

_HOMES = {"load_model": "harness.predict", "load_results": "harness.report.frame"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that the command line starts without torch and pandas."""
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
