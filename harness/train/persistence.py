"""Checks that a resumed run would see all that a method has learned, before that can cost a result."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from harness.errors import HarnessError
from harness.train.method import Method
from harness.train.weights import branches_of, step_state

_TORCHS_OWN = frozenset(vars(nn.Module()))


@contextmanager
def only_values_change(method: Method) -> Iterator[None]:
    before = _structure(method)
    yield
    after = _structure(method)
    if changed := sorted(name for name in before | after if before.get(name) != after.get(name)):
        raise HarnessError(
            f"learn changed self.{changed[0]}, which a resumed or reloaded run would lose. Create it in grow, as a "
            "module, parameter or buffer of its final shape, or keep it in a local variable."
        )


def _structure(method: Method) -> dict[str, object]:
    frozen = set(map(id, branches_of(method).values()))
    plain = {name: _outline(value) for name, value in _attributes(method, "", frozen)}
    return plain | {name: tensor.shape for name, tensor in step_state(method).items()}


def _attributes(module: nn.Module, prefix: str, skipped: set[int]) -> Iterator[tuple[str, object]]:
    """Private attributes count only on the method itself: torch's modules keep their caches in them."""
    for name, value in vars(module).items():
        if name not in _TORCHS_OWN and not (prefix and name.startswith("_")):
            yield prefix + name, value
    for name, child in module.named_children():
        # Training on several GPUs swaps the BatchNorm layers for synchronised ones.
        if id(child) not in skipped and not isinstance(child, nn.modules.batchnorm._BatchNorm):
            yield from _attributes(child, f"{prefix}{name}.", skipped)


def _outline(value: object) -> object:
    if isinstance(value, dict):
        return {key: _outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_outline(item) for item in value]
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    return repr(value) if isinstance(value, int | float | str | None) else id(value)
