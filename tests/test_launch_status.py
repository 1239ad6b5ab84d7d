"""`status`, `logs` and `cancel` on stores made by hand, with a stand-in for SLURM's clients."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from harness.cli.planning import Planner
from harness.errors import HarnessError
from harness.launch import queue
from harness.launch.status import START_MARK
from harness.store import Progress, StepResult, Store
from harness.store.attempts import LEASE_SECONDS
from harness.store.submissions import Batch, Ticket, add_ticket
from harness.sweep import requested_runs

STEP = StepResult(
    step=1, classes=2, top1=1, top5=1, task_top1=[], params_m=1, own_params_m=1, memory=0, seconds=0, own_seconds=0
)
TICKET = Ticket(job="7_0", name="supernet-abc", batch="batch", steps=None, attempts=0)
PROGRESS = Progress(2, "train", 3, 9, 600.0)


@pytest.fixture
def store(harness, tmp_path):
    return Store(tmp_path / "results")


@pytest.fixture
def add_run(store):
    def add(seed=0, steps=0):
        run = requested_runs(["digits_b0s5"], ["supernet"], [], [], "smoke", [seed])[0]
        folder = store.folder(run.key)
        folder.write_record(replace(Planner([run], store, None, None, False).record(run), steps=[STEP] * steps))
        return folder

    return add


@pytest.fixture
def squeue(tmp_path, monkeypatch):
    """Sets what `squeue` does. No other program is on the PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def answer(script):
        (tmp_path / "bin" / "squeue").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / "squeue").chmod(0o755)

    return answer


def end_attempt(folder, error):
    with suppress(type(error)), folder.lock() as lock:
        lock.report(PROGRESS)
        raise error


def run_elsewhere(folder, *, silent_for=0.0, slurm_job=None):
    attempt = {"state": "running", "number": 1, "host": "node9", "pid": 5, "launcher": 5, "slurm_job": slurm_job}
    path = folder.path / "attempts" / "1.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(attempt | {"progress": vars(PROGRESS)}))
    os.utime(path, (time.time() - silent_for,) * 2)


def rows(output):
    return [" ".join(line.split()[3:]) for line in output.splitlines() if line.startswith("digits")]


def test_every_seed_has_its_own_state_and_damage_is_named(harness, add_run, squeue):
    add_run(0, steps=5)
    run_elsewhere(add_run(1, steps=1))
    end_attempt(add_run(2, steps=1), HarnessError("Cannot read a.png."))
    end_attempt(add_run(3, steps=1), KeyboardInterrupt())
    run_elsewhere(add_run(4, steps=1), silent_for=LEASE_SECONDS + 1)
    add_run(5)
    add_run(6, steps=2)
    (damaged := add_run(7).record_file).write_text("{")
    output = harness("status")
    assert rows(output) == [
        "0 done 5/5",
        "1 running 1/5 node9:5 step 2, train epoch 3/9, 10 min left",
        "2 failed 1/5 step 2, train epoch 3/9: Cannot read a.png.",
        "3 interrupted 1/5 step 2, train epoch 3/9",
        "4 interrupted 1/5 step 2, train epoch 3/9",
        "5 not started 0/5",
        "6 stopped 2/5",
    ]
    assert f"{damaged} is damaged" in output
    assert rows(harness("status", "--seed", 5, "--protocol", "digits_*")) == ["5 not started 0/5"]
    assert "Did you mean 'supernet'" in harness("status", "--method", "supernt", fails=True)
    assert "No run" in harness("status", "--seed", 99, fails=True)
    assert "running on node9. Cancel it there" in harness("cancel")


def test_a_lock_on_another_node_blocks_only_while_its_holder_lives(add_run):
    folder = add_run()
    run_elsewhere(folder, silent_for=LEASE_SECONDS - 30)
    assert folder.lock() is None
    run_elsewhere(folder, silent_for=LEASE_SECONDS + 1)
    assert folder.lock()


@pytest.mark.parametrize("command", ["status", "logs", "cancel"])
def test_the_commands_are_light_and_take_an_empty_store(harness, add_run, command):
    assert "holds no runs" in harness(command)
    add_run()
    code = (
        f"import sys; from harness.cli import main; main([{command!r}], standalone_mode=False);"
        "assert not {'torch', 'pandas', 'submitit'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


KILLED = "slurmstepd: error: *** JOB 7 ON node9 CANCELLED AT 2027-01-01T00:00:00 {}***\nstep 1/5"


@pytest.mark.parametrize(
    ("listed", "log", "expected"),
    [
        ("7_0|supernet-abc|PENDING|Priority", None, "queued .* Priority"),
        ("7_0|supernet-abc|PENDING|PartitionConfig", None, "queued .* lower --cpus"),
        ("7_0|supernet-abc|SUSPENDED|None", "", "queued .* SUSPENDED"),
        ("7_0|supernet-abc|RUNNING|None", "", "running"),
        ("7_0|supernet-abc|OUT_OF_MEMORY|None", "", "failed .* Raise --mem"),
        ("7_0|supernet-abc|FAILED|None", None, "failed .* wrote no log"),
        ("7_0|another-job|RUNNING|None", None, "cancelled .* before it started"),
        # SLURM has forgotten the job.
        ("", None, "cancelled .* before it started"),
        ("", KILLED.format(""), "cancelled"),
        ("", KILLED.format("DUE TO TIME LIMIT "), "failed .* time limit"),
        ("", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "failed .* Raise --mem"),
        ("", "ImportError: no torch\nsrun: error: node9: task 0: Exited with exit code 1", "failed .* no torch$"),
        ("", KILLED.format("DUE TO JOB REQUEUE ") + f"\n{START_MARK}\nBus error", "failed .* Bus error$"),
    ],
)
def test_a_jobs_state_needs_no_accounting(harness, store, add_run, squeue, listed, log, expected):
    add_ticket(add_run(), TICKET)
    squeue(f"echo '{listed}'")
    if log is not None:
        (path := Batch(store, TICKET.batch).log_file(TICKET.job)).parent.mkdir(parents=True)
        path.write_text(f"{START_MARK}\n{log}\n")
    (row,) = rows(harness("status"))
    assert re.match(f"0 {expected}", row)


def test_a_job_that_slurm_has_ended_is_not_running_on_the_strength_of_its_lease(harness, add_run, squeue):
    add_ticket(folder := add_run(steps=1), TICKET)
    run_elsewhere(folder, slurm_job=TICKET.job)
    squeue("echo '7_0|supernet-abc|NODE_FAIL|None'")
    assert rows(harness("status")) == ["0 failed 1/5 job 7_0 step 2, train epoch 3/9: The job's node failed."]


def test_a_later_local_attempt_outranks_an_old_job(harness, add_run, squeue):
    add_ticket(folder := add_run(), TICKET)
    end_attempt(folder, KeyboardInterrupt())
    squeue("echo '7_0|supernet-abc|TIMEOUT|None'")
    assert rows(harness("status"))[0].startswith("0 interrupted")


def test_a_silent_or_absent_slurm_does_not_hang_status(harness, add_run, squeue, monkeypatch):
    add_ticket(add_run(), TICKET)
    assert re.search("squeue is not on this machine.*1 submitted", harness("status"), re.DOTALL)
    monkeypatch.setattr(queue, "ANSWER_SECONDS", 0.2)
    squeue("exec /bin/sleep 600")
    assert re.search("gave no answer.*1 submitted", harness("status"), re.DOTALL)
    assert "gave no answer" in harness("cancel", fails=True)


def test_force_does_not_set_aside_what_a_queued_job_will_write(harness, add_run, squeue):
    folder = add_run(steps=1)
    folder.write_record(replace(folder.record(), data="other"))
    add_ticket(folder, TICKET)
    squeue("echo '7_0|supernet-abc|PENDING|None'")
    run = ("run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1, "--force")
    assert "job 7_0. Use `harness cancel` first" in harness(*run, fails=True)
    assert folder.record().data == "other"
