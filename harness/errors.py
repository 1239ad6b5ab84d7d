"""The one error type that users see, and one that only launchers do."""

from collections.abc import Iterable
from difflib import get_close_matches


class HarnessError(Exception):
    """A fault that the user can mend. The command line prints its message without a traceback."""


class TakenError(Exception):
    """Another process is training the run, and the launcher may have other work to do first."""


def unknown(kind: str, name: str, known: Iterable[str]) -> HarnessError:
    """The error for a misspelt name, with the nearest valid one."""
    names = sorted(set(known))
    nearest = get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return HarnessError(f"Unknown {kind} {name!r}. {advice}")
