"""Recipe values: how they are typed on the command line, checked and printed."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from harness.errors import HarnessError

Value = bool | int | float | str
Overrides = Mapping[str, Value]


def literal(text: str) -> Value:
    """What a user means by `text`."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text


def show(value: Value) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def show_overrides(overrides: Overrides) -> str:
    return " ".join(f"{key}={show(value)}" for key, value in sorted(overrides.items()))


def recorded(key: str, value: Value) -> Value:
    """A value as records hold it: a file by its name alone, since a path is no part of a run's identity."""
    return Path(show(value)).name if key == "order" else value


def parse_settings(settings: Iterable[str]) -> list[dict[str, Value]]:
    """Every combination that `KEY=A,B` settings sweep; one empty combination for no settings."""
    sweeps: dict[str, list[Value]] = {}
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        if not key or not all(item.strip() for item in text.split(",")):
            raise HarnessError(f"A setting is KEY=VALUE, or KEY=A,B to sweep; got {setting!r}.")
        if key in sweeps:
            raise HarnessError(f"{key} is set twice. To run both values, write {key}=A,B.")
        sweeps[key] = list(dict.fromkeys(literal(item) for item in text.split(",")))
    return [dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values())]


def one_setting(settings: Iterable[str]) -> dict[str, Value]:
    first, *others = parse_settings(settings)
    if others:
        raise HarnessError("This command takes one run, so --set takes one value for each key.")
    return first


@dataclass(frozen=True)
class Key:
    """A recipe key: its default, and the values that it accepts.

    The type is the default's. `words` are accepted besides numbers; for a text key they are the only choices.
    """

    default: Value
    words: tuple[str, ...] = ()
    minimum: float | None = None
    above: float | None = None
    below: float | None = None
    kind: type | None = None
    """The numeric type, where the default is a word."""
    tidy: Callable[[str], str] | None = None
    """Gives free text its one spelling, or raises ValueError with what it should be."""

    def check(self, name: str, value: Value) -> Value:
        try:
            return self._checked(value)
        except ValueError as error:
            raise HarnessError(f"{name} must be {error}, not {show(value)!r}.") from error

    def _checked(self, value: Value) -> Value:
        kind = self.kind or type(self.default)
        if value in self.words:
            return value
        if kind is bool:
            if not isinstance(value, bool):
                raise ValueError("true or false")
            return value
        if kind is str:
            if self.words:
                raise ValueError(f"one of {', '.join(self.words)}")
            return self.tidy(show(value)) if self.tidy else show(value)
        if isinstance(value, bool | str) or not self._in_range(value) or (kind is int and value != int(value)):
            raise ValueError(self._number_wanted(kind))
        return int(value) if kind is int else float(value)

    def _in_range(self, number: float) -> bool:
        return (
            math.isfinite(number)
            and (self.minimum is None or number >= self.minimum)
            and (self.above is None or number > self.above)
            and (self.below is None or number < self.below)
        )

    def _number_wanted(self, kind: type) -> str:
        bounds = {"of at least": self.minimum, "above": self.above, "below": self.below}
        limits = " and ".join(f"{word} {show(bound)}" for word, bound in bounds.items() if bound is not None)
        number = f"a {'whole ' if kind is int else ''}number {limits}".rstrip()
        return " or ".join([number, *map(repr, self.words)])
