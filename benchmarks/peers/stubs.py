"""Lets a peer's code import modules that it never uses in what is timed."""

import sys
from importlib import import_module
from types import ModuleType


def stub_if_missing(module, *names):
    """The names are None, so code that does use one fails rather than being timed without it."""
    try:
        import_module(module)
    except ImportError:
        sys.modules[module] = ModuleType(module)
        vars(sys.modules[module]).update(dict.fromkeys(names))
