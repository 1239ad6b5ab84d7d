import os
import signal
import sys

# Before torch loads: tests run side by side, and results are bit-identical only at one thread count.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from click.testing import CliRunner
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure():
    # A shell starts background jobs deaf to Ctrl-C, and the processes that tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _private_folders(tmp_path_factory):
    """No test touches the user's data, cache or store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HARNESS_RESULTS", str(tmp_path_factory.mktemp("results")))
        patch.setenv("HARNESS_EXECUTOR", "local")
        patch.delenv("HARNESS_DATA", raising=False)
        yield


def invoke(*arguments, fails=False, input=None):
    """The output of a `harness` command, run in this process. `run` is local and on the CPU by default."""
    from harness.cli import main

    arguments = [str(argument) for argument in arguments]
    if arguments[0] == "run":
        arguments[1:1] = ["--executor", "local", "--device", "cpu"]
    result = CliRunner().invoke(main, arguments, input=input, catch_exceptions=False)
    assert fails is None or (result.exit_code != 0) == fails, result.output
    return result.output


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """`invoke`, in an empty folder whose store is ./results."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_RESULTS", str(tmp_path / "results"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield invoke
    # A real command is a process of its own, and forgets the user's modules.
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def stored(tmp_path):
    """A function that gives the store's records by (method, overrides, seed)."""
    from harness.store import Store

    def read(results="results"):
        records, damaged = Store(tmp_path / results).read()
        assert not damaged
        return {(record.method, record.key.overrides, record.seed): record for _, record in records}

    return read
