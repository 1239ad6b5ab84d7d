"""What a user asks a report for: stores, protocols, a scale and settings."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from harness.errors import HarnessError, unknown
from harness.report.results import Results
from harness.report.variants import MCTD, Variant
from harness.spec.methods import METHODS, find_method
from harness.spec.protocol import Protocol, builtin_ids, find_protocols, load_protocol
from harness.spec.run import method_keys
from harness.spec.values import Overrides, Value, parse_settings, show
from harness.store.lookup import spelling


@dataclass(frozen=True)
class Target:
    """A protocol, as far as reports know it. Its file and images need not be at hand."""

    name: str
    increment: int
    argument: str
    """What follows `--protocol` in a command that trains on it."""
    seeds: int = 3
    protocol: Protocol | None = None

    @classmethod
    def of(cls, protocol: Protocol, argument: str | None = None) -> "Target":
        return cls(protocol.name, protocol.increment, argument or protocol.name, protocol.default_seeds, protocol)


@dataclass(frozen=True)
class Selection:
    stores: Sequence[Path]
    protocols: Sequence[str] = ()
    scale: str | None = None
    settings: Sequence[str] = ()

    @cached_property
    def results(self) -> Results:
        return Results(self.stores)

    @cached_property
    def sweep(self) -> Sequence[Overrides]:
        return parse_settings(self.settings)

    @cached_property
    def fixed(self) -> Overrides:
        """The settings that are not swept."""
        return {key: value for key, value in self.sweep[0].items() if all(one[key] == value for one in self.sweep)}

    def refuse_sweep(self) -> None:
        if len(self.sweep) > 1:
            raise HarnessError("Give each --set one value here. `harness compare` and `harness plot steps` sweep.")

    def warnings(self) -> list[str]:
        absent = [store for store in self.stores if not store.exists() and store != _default_store()]
        return [*(f"There is no store at {_short(store)}." for store in absent), *self.results.warnings]

    def targets(self, otherwise: Iterable[str]) -> list[Target]:
        found: dict[str, Target] = {}
        for text in self.protocols or otherwise:
            found |= {target.name: target for target in self.find(text)}
        return list(found.values())

    def stored_protocols(self) -> list[str]:
        stored = self.results.protocols().keys()
        return [*(name for name in builtin_ids() if name in stored), *sorted(stored - set(builtin_ids()))]

    def find(self, text: str) -> list[Target]:
        """The protocols meant by an id, a glob, a file, or the name that a stored protocol's file had."""
        names = list(dict.fromkeys([*builtin_ids(), *self.stored_protocols()]))
        if matches := [text] if text in names else [name for name in names if fnmatchcase(name, text)]:
            return [self._named(name, f"{name}.toml") for name in matches]
        path = Path(text)
        try:
            return [Target.of(protocol, text) for protocol in find_protocols([text])]
        except HarnessError:
            if path.suffix == ".toml" and path.stem in names and path.stem not in builtin_ids():
                return [self._named(path.stem, text)]
            if path.suffix:
                raise
        raise unknown("protocol", text, names)

    def _named(self, name: str, file: str) -> Target:
        if name in builtin_ids():
            return Target.of(load_protocol(name))
        return Target(name, self.results.protocols()[name].protocol_fields["increment"], file)

    def check_keys(self, sweep: Iterable[Overrides], variants: Iterable[Variant]) -> None:
        """Refuses a key that none of these methods reads, which would select their default runs, or a bad value."""
        settings = [pair for one in sweep for pair in one.items()]
        refuse_lookalikes(str(value) for key, value in settings if key == "order")
        files = {variant.method: variant.file or variant.method for variant in variants if variant.runnable}
        recipes = [record.recipe for _, record in self.results if record.method in files] if settings else []
        for key, value in settings:
            if spelling(key, value) not in {show(recipe[key]) for recipe in recipes if key in recipe}:
                _check_with_methods(key, value, files.values(), {name for recipe in recipes for name in recipe})

    def command(self, words: Iterable[str], scale: str, settings: Overrides, seeds: int | None = None) -> str:
        """A `harness run` that writes where this selection reads."""
        line = ["harness", "run", *words]
        line += ["--scale", scale] if scale != "paper" else []
        line += [word for key, value in settings.items() for word in ("--set", f"{key}={show(value)}")]
        line += ["--seeds", str(seeds)] if seeds else []
        line += ["--results", _short(self.stores[0])] if self.stores[0] != _default_store() else []
        return shlex.join(line)


def _check_with_methods(key: str, value: Value, methods: Iterable[str], known: set[str]) -> None:
    """This imports torch, so it is left for settings that the records cannot vouch for."""
    unseen = False
    for text in sorted(methods, key=lambda text: text != MCTD.method):
        if text not in METHODS and not Path(text).is_file():
            unseen = unseen or not known
            continue
        keys = method_keys(find_method(text), load_protocol("cifar100_b50s10"), "paper")
        if key in keys:
            keys[key].check(key, value)
            return
        known = known | keys.keys()
    if key not in known and not unseen:
        raise unknown("recipe key", key, known)


def refuse_lookalikes(paths: Iterable[str]) -> None:
    """Records know a file by its name alone, so a path must not promise more than that."""
    by_name: dict[str, Path] = {}
    for text in paths:
        path = Path(text).expanduser()
        if len(path.parts) > 1 and not path.is_file():
            raise HarnessError(f"{text} does not exist. For the stored runs of that name, write {path.name}.")
        if by_name.setdefault(path.name, path.resolve()) != path.resolve():
            raise HarnessError(f"Two different files are named {path.name}, and a store holds one. Rename one.")


def _default_store() -> Path:
    return Path(os.environ.get("HARNESS_RESULTS") or "results").expanduser().absolute()


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
