"""Finding a method's class. Only `load_method` imports torch."""

import importlib
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from harness.errors import HarnessError, unknown

if TYPE_CHECKING:
    from harness.train.method import Method


class Builtin(NamedTuple):
    module: str
    label: str
    summary: str


METHODS = {
    "mctd": Builtin("harness.mctd.gate", "MCTD", "the supernet, weighted by a multi-centroid gate"),
    "supernet": Builtin("harness.mctd.supernet", "Supernet", "MCTD without its gate: a branch and a head per task"),
    "der": Builtin("harness.baselines.der", "DER", "Dynamically Expandable Representation, without pruning"),
    "der+gate": Builtin("harness.baselines.der_gate", "DER + gate", "MCTD's gate on a trained DER"),
    "ccgn": Builtin("harness.baselines.ccgn", "CCGN", "CCGN's task predictor on the supernet"),
    "finetune": Builtin("harness.baselines.finetune", "Fine-tuning", "no memory: the lower bound"),
    "bound": Builtin("harness.baselines.bound", "Bound", "keeps every image: the upper bound"),
    "icarl": Builtin("harness.baselines.icarl", "iCaRL", "sigmoid distillation; tables show the nearest mean"),
    "ucir": Builtin("harness.baselines.ucir", "UCIR", "feature distillation; tables show the cosine head"),
    "bic": Builtin("harness.baselines.bic", "BiC", "bias correction fitted on held-out exemplars"),
    "wa": Builtin("harness.baselines.wa", "WA", "weight aligning"),
    "podnet": Builtin("harness.baselines.podnet", "PODNet", "pooled-output distillation; tables show the head"),
    "rpsnet": Builtin("harness.baselines.rpsnet", "RPSNet", "random paths, chosen on held-out training images"),
    "dytox": Builtin("harness.baselines.dytox", "DyTox", "a transformer with a token per task"),
    "foster": Builtin("harness.baselines.foster", "FOSTER", "boosting, then compression; tables show the student"),
}


@dataclass(frozen=True)
class MethodRef:
    name: str
    """A built-in's name, or a user's file name with its `.py`, so that the two can never be confused."""
    file: Path | None = None


def find_method(text: str) -> MethodRef:
    if text in METHODS:
        return MethodRef(text)
    if not text.endswith(".py"):
        raise unknown("method", text, METHODS)
    path = Path(text).expanduser().resolve()
    if not path.is_file():
        raise HarnessError(f"Method file {text} does not exist.")
    return MethodRef(path.name, path)


@cache
def load_method(ref: MethodRef) -> type["Method"]:
    from harness.train.method import Method

    module = _import_file(ref.file) if ref.file else importlib.import_module(METHODS[ref.name].module)
    defined = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Method) and value.__module__ == module.__name__
    }
    leaves = [method for method in defined if not any(method in other.__mro__[1:] for other in defined)]
    if len(leaves) != 1:
        found = ", ".join(sorted(method.__name__ for method in leaves)) or "none"
        raise HarnessError(
            f"{ref.file}, line 1: the file must define one subclass of harness.api.Method; found {found}."
        )
    (method,) = leaves
    if missing := sorted(method.__abstractmethods__):
        line = next((f.__code__.co_firstlineno for f in vars(method).values() if hasattr(f, "__code__")), 1)
        raise HarnessError(f"{ref.file}, line {line}: {method.__name__} must also define {', '.join(missing)}.")
    return method


def _import_file(path: Path) -> ModuleType:
    module = ModuleType(f"harness_method_{sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that a neighbour named like a library cannot shadow it.
    try:
        # Compiled afresh: cached bytecode misses an edit made within a second, and the digest would not.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise HarnessError(describe_failure(error, path)) from error
    return module


def describe_failure(error: BaseException, file: Path) -> str:
    """An exception, placed at the last line of the user's `file` that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    if isinstance(error, SyntaxError) and not lines:
        return f"{file}, line {error.lineno or 1}: {type(error).__name__}: {error.msg}"
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"
