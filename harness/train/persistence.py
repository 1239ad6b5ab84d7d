"""Checks that a resumed run would see all that a method has learned, before that can cost a result."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.errors import HarnessError
from harness.train.method import Method
from harness.train.weights import step_state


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
    plain = {name: _outline(value) for name, value in vars(method).items() if name != "training"}
    plain.pop("_non_persistent_buffers_set")
    hidden = {"_parameters", "_buffers", "_modules"}
    shapes = {name: tensor.shape for name, tensor in step_state(method).items()}
    return {name: outline for name, outline in plain.items() if name not in hidden} | shapes


def _outline(value: object) -> object:
    if isinstance(value, dict):
        return {key: _outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_outline(item) for item in value]
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    return repr(value) if isinstance(value, int | float | str | None) else id(value)
