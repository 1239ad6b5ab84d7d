"""For the launchers' tests: a method that can be held or made to fail, and ways to watch it."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

SMOKE = ("--protocol", "digits_b0s5", "--scale", "smoke")
PUPPET_RUN = (*SMOKE, "--seeds", 1, "--steps", 3, "--method", "puppet.py", "--set", "train.epochs=3")
# The first learning rate is sound, and the second makes the supernet's loss infinite.
ONE_DIVERGES = (*SMOKE, "--seeds", 1, "--steps", 2, "--set", "train.epochs=4", "--set", "train.lr=0.05,1e30")

PUPPET = """
import json, os, signal, time
from pathlib import Path

import torch
from torch import distributed

from harness.api import HarnessError
from harness.mctd.supernet import Supernet
from strings import HOLD


def rank():
    return distributed.get_rank() if distributed.is_initialized() else 0


def note(**facts):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps({"pid": os.getpid(), "rank": rank(), **facts}) + "\\n")


class Puppet(Supernet):
    @classmethod
    def defaults(cls, setting):
        return Supernet.defaults(setting) | {"act": "well"}

    def learn(self, step):
        fit = step.fit

        def watched(phase, modules, loss, **options):
            def counted(batch):
                note(event="batch", step=step.number, phase=phase, labels=batch.labels.tolist())
                return loss(batch)

            fit(phase, modules, counted, **options)

        step.fit = watched
        super().learn(step)
        weights = sum(parameter.double().abs().sum().item() for parameter in self.parameters())
        note(event="learnt", step=step.number, memory=step.remember().ids.tolist(), weights=weights)

    def before_epoch(self, epoch, auxiliary):
        if (len(self.tasks), epoch) != (2, 2):
            return
        act = self.recipe["act"]
        note(event="midway", act=act, threads=torch.get_num_threads())
        if act == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if act == "second_rank_fails" and rank() == 1:
            raise HarnessError("Only the second rank knows this.")
        while Path(HOLD).exists():
            time.sleep(0.05)
"""


def write_puppet(*, hold=False):
    """In the working folder. With `hold`, it stops before the third epoch of step 2 until `release`."""
    Path("puppet.py").write_text(PUPPET)
    Path("strings.py").write_text('HOLD = "hold"\n')
    if hold:
        Path("hold").touch()


def release():
    Path("hold").unlink()


def notes(event):
    lines = Path("notes.jsonl").read_text().split("\n")[:-1] if Path("notes.jsonl").exists() else []
    return [note for note in map(json.loads, lines) if note["event"] == event]


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def numbers(records):
    """All that was measured, the checksum of each step's test outputs included, less the times."""
    return {key: [replace(step, seconds=0, own_seconds=0) for step in record.steps] for key, record in records.items()}


@contextmanager
def background_run(*arguments):
    """A local `harness run` in a process group of its own, as a shell would start it."""
    command = [sys.executable, "-m", "harness", "run", "--executor", "local", "--device", "cpu", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()
