"""What the benchmark's sections share."""

import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from harness.train.devices import synchronise

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))

import fake_data  # noqa: E402


class Row(NamedTuple):
    name: str
    value: float
    unit: str
    note: str = ""


@dataclass(frozen=True)
class Bench:
    device: torch.device
    quick: bool
    scratch: Path
    pycil: Path | None
    authors: Path | None

    def size(self, *, quick, cpu, cuda=None):
        return quick if self.quick else cuda if cuda is not None and self.device.type == "cuda" else cpu

    def seconds(self, work, repeats=1):
        """The median. Of three or more repeats, it leaves out a slow first call."""
        times = []
        for _ in range(1 if self.quick else repeats):
            synchronise(self.device)
            start = time.perf_counter()
            work()
            synchronise(self.device)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def python(self, *arguments, repeats=1):
        """The seconds that a whole process takes."""
        return self.seconds(lambda: output_of(*arguments), repeats)

    def harness(self, *arguments, repeats=1):
        return self.python("-m", "harness", *arguments, repeats=repeats)

    def harness_run(self, store, *arguments):
        return self.harness("run", "--executor", "local", "--device", self.device, "--results", store, *arguments)

    def generated_folder(self, name, classes, train, test):
        """Class folders of 32x32 PNG files, with `train` and `test` images of each class."""
        return fake_data.write_folder(self.scratch / name, classes, train, test)

    def protocol_for(self, folder, increment, memory):
        path = folder.with_suffix(".toml")
        fields = f"dataset = '{folder.name}'\nbase = {increment}\nincrement = {increment}\nmemory = {memory}\n"
        path.write_text(fields, encoding="utf-8")
        return path


def output_of(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, check=True, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    ).stdout


def set_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]
