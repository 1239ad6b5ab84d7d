"""From what was asked for to the stages that yield it, and their identity."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from hashlib import sha256
from typing import NamedTuple

from harness.errors import HarnessError
from harness.spec.methods import MethodRef, describe_failure, find_method, load_method
from harness.spec.orders import class_order
from harness.spec.protocol import Protocol
from harness.spec.recipe import Recipe, Setting, recipe_keys
from harness.spec.schedule import idle_schedule_keys
from harness.spec.values import Key, Overrides, Value, recorded, show_overrides


def short_hash(*values: object) -> str:
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


class RunKey(NamedTuple):
    """What users call a run. A store holds one run per key."""

    protocol: str
    scale: str
    method: str
    overrides: str
    seed: int

    def __str__(self) -> str:
        return " ".join(filter(None, (self.protocol, self.scale, self.method, self.overrides, f"seed {self.seed}")))


@dataclass(frozen=True)
class Request:
    """A method on a protocol, over however many seeds. Each field is as a user would type it."""

    protocol: str
    method: str
    overrides: Overrides = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """One stage of training, fully resolved, before any data is seen."""

    protocol: Protocol
    method: MethodRef
    scale: str
    seed: int
    recipe: Recipe
    """Every value that this stage or an ancestor reads."""
    overrides: Overrides
    order: str
    """The `order` key as typed; the recipe holds only a file's name."""
    unread: tuple[str, ...] = ()
    parent: "Run | None" = None
    readout: bool = False
    """Whether this stage only rescores what its parent stored, as for another ζ."""

    @cached_property
    def key(self) -> RunKey:
        return RunKey(self.protocol.name, self.scale, self.method.name, show_overrides(self.overrides), self.seed)

    def lineage(self) -> Iterator["Run"]:
        """The ancestors, oldest first, and then this run."""
        if self.parent:
            yield from self.parent.lineage()
        yield self

    def class_order(self, classes: Sequence[str]) -> tuple[int, ...]:
        return class_order(self.order, self.protocol.dataset, classes, self.seed)

    def identity(self, data: str, order: Sequence[int]) -> str:
        """A hash of everything that decides the result, code aside."""
        protocol = self.protocol
        return short_hash(
            data,
            (protocol.base, protocol.increment, protocol.memory, protocol.memory_per_class, protocol.image_size),
            (self.method.name, self.scale, self.seed, list(order), dict(self.recipe)),
            self.parent.identity(data, order) if self.parent else None,
        )


@cache
def method_keys(method: MethodRef, protocol: Protocol, scale: str) -> dict[str, Key]:
    """The recipe keys of a method and of the stages under it."""
    method_class = load_method(method)
    setting = Setting.of(protocol, scale)
    try:
        own = recipe_keys(method_class.defaults(setting), method_class.scaled(setting), setting)
    except Exception as error:
        if method.file:
            raise HarnessError(describe_failure(error, method.file)) from error
        raise
    if not method_class.parent:
        return own
    return own | method_keys(find_method(method_class.parent), protocol, scale)


def resolve(protocol: Protocol, method: MethodRef, scale: str, seed: int, settings: Overrides) -> Run:
    """The run that `settings` give. Keys that the method does not read are ignored."""
    method_class = load_method(method)
    keys = method_keys(method, protocol, scale)
    defaults: dict[str, Value] = {name: key.default for name, key in keys.items()}
    given = {name: keys[name].check(name, value) for name, value in settings.items() if name in keys}
    recipe = defaults | {name: recorded(name, value) for name, value in given.items()}
    setting = Setting.of(protocol, scale)
    parent = resolve(protocol, find_method(method_class.parent), scale, seed, given) if method_class.parent else None
    idle = {*idle_schedule_keys(recipe), *method_class.unread(recipe, setting), *(parent.unread if parent else ())}
    unread = tuple(sorted(idle))
    recipe |= {name: defaults[name] for name in unread}
    method_class.check(recipe, setting)
    overrides = {name: value for name, value in sorted(recipe.items()) if value != defaults[name]}
    run = Run(protocol, method, scale, seed, recipe, overrides, str(given.get("order", defaults["order"])), unread)
    if overrides.keys() & method_class.readout_keys:
        trained = {name: value for name, value in given.items() if name not in method_class.readout_keys}
        return replace(run, parent=resolve(protocol, method, scale, seed, trained), readout=True)
    return replace(run, parent=parent)
