"""What a process that trains needs around `run_job`, whichever launcher started it."""

import os
import socket
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import distributed

from harness.errors import HarnessError, TakenError
from harness.launch.graph import TAKEN
from harness.launch.status import START_MARK
from harness.plan import Job
from harness.spec.digest import code_digest
from harness.spec.methods import MethodRef, load_method
from harness.store import Store
from harness.train.devices import find_device
from harness.train.runner import run_job

# The other ranks sit idle while the first waits for the lock. A rank that dies is noticed by the launcher.
_RANK_TIMEOUT = timedelta(days=7)


def join_ranks(device_name: str, rank: int, ranks: int, meeting_file: Path) -> None:
    """All ranks are on one machine, so they meet in a file, which unlike a port is never taken, and use loopback."""
    device = find_device(device_name)
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # For a 1x1 convolution the two layouts that it complains of are the same.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{meeting_file}",
        rank=rank,
        world_size=ranks,
        timeout=_RANK_TIMEOUT,
    )


def pin_code(methods: Iterable[MethodRef]) -> None:
    """Loads and digests each method at one moment, so that an edit hours later cannot give old code a new digest."""
    for method in methods:
        with suppress(Exception):  # That method's own jobs report it.
            load_method(method)
            code_digest(method)


def explain(error: Exception, details: TextIO) -> str:
    """The cause in a line. An error that no user can be expected to mend leaves its traceback in `details`."""
    if isinstance(error, HarnessError | OSError):
        return str(error)
    with suppress(OSError):
        traceback.print_exception(error, file=details)
    return f"{type(error).__name__}: {error}".splitlines()[0] + " (`harness logs` has the traceback)"


def run_logged(job: Job, *, bar: bool, first_rank: bool = True) -> str | None:
    """Trains `job`, with a copy of its lines in its log. Returns the cause if it failed, or `TAKEN`."""
    log: Any = _Log(Store(job.results).folder(job.run.key).log_file)
    out: Any = _Tee(sys.stdout, log, bar)
    err: Any = _Tee(sys.stderr, log, bar)
    with _framed(log, first_rank), redirect_stdout(out), redirect_stderr(err):
        try:
            run_job(job)
        except TakenError:
            return TAKEN
        except Exception as error:
            cause = explain(error, log)
            log.write(f"Error: {cause}\n")
            return cause
    return None


@contextmanager
def _framed(log: "_Log", first_rank: bool) -> Iterator[None]:
    if first_rank:
        log.write(f"{START_MARK}{datetime.now():%Y-%m-%d %H:%M:%S} on {socket.gethostname()}\n")
    try:
        yield
    except KeyboardInterrupt:
        if first_rank:
            log.write("Interrupted\n")
        raise


class _Log:
    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, text: str) -> None:
        # A full disk is reported by the first write that matters.
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)


class _Tee:
    def __init__(self, stream: TextIO, log: _Log, bar: bool) -> None:
        self._stream, self._log, self._bar = stream, log, bar

    def write(self, text: str) -> int:
        if text and "\r" not in text:  # A progress bar redraws itself with carriage returns.
            self._log.write(text)
        return self._stream.write(text)

    def isatty(self) -> bool:
        return self._bar and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
