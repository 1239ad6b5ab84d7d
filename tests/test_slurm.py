"""Against a real one-node SLURM, which these tests start."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from launching import ONE_DIVERGES, PUPPET_RUN, SMOKE, notes, numbers, release, until, write_puppet

from harness.provenance import git_commit

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]

SCRIPT = Path(__file__).parent.parent / ".ci" / "slurm"
SLURM = ("--executor", "slurm", "--cpus", 1, "--mem", "4G")
HELD = ("--sbatch", "hold")


@pytest.fixture(scope="module")
def cluster():
    """The cluster's folder."""
    cannot = pytest.fail if os.environ.get("HARNESS_REQUIRE_SLURM") == "1" else pytest.skip
    if sys.platform != "linux":
        cannot("SLURM needs Linux")
    folder = tempfile.mkdtemp(prefix="slurm-", dir="/tmp")  # Short, as it holds sockets.
    env = os.environ | {"ACCOUNTING": "1", "CPUS": "2", "OWNER": str(os.getpid())}
    try:
        started = subprocess.run([SCRIPT, "start", folder], env=env, capture_output=True, text=True)
        if started.returncode:
            cannot(started.stderr.strip())
        yield Path(folder)
    finally:
        subprocess.run([SCRIPT, "stop", folder], capture_output=True)
        shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def _clients(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{cluster / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HARNESS_CONFIG", str(tmp_path / "slurm.toml"))
    yield
    slurm("scancel", "--partition=main")
    until(lambda: not queue())


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queue(field="%T"):
    return dict(line.split(" ", 1) for line in slurm("squeue", "-h", "-r", "-o", f"%i {field}").splitlines())


@contextmanager
def at_most_queued(jobs):
    def limit(value):
        slurm("sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={value}")
        until(lambda: value < 0 or f"MaxSubmitJobsPU={value}" in slurm("scontrol", "show", "assoc_mgr", "flags=qos"))

    limit(jobs)
    try:
        yield
    finally:
        limit(-1)


def test_results_are_those_of_the_local_executor(harness, stored):
    results = "a user's results"
    harness("run", *SMOKE, "--seeds", 2, *SLURM, "--device", "auto", "--gpus", 0, "--wait", "--results", results)
    harness("run", *SMOKE, "--seeds", 2)
    assert all(record.finished for record in stored(results).values())
    assert numbers(stored(results)) == numbers(stored())
    for key, record in stored(results).items():
        assert record.digests == stored()[key].digests
        assert record.provenance[0].commit == git_commit()
    assert "4 done" in harness("status", "--results", results)
    assert "mctd seed 1: step 5/5" in harness("logs", "--results", results)
    assert "0 to train" in harness("run", *SMOKE, "--seeds", 2, *SLURM, "--results", results)


def test_a_job_survives_both_kinds_of_requeue_with_the_code_it_was_given(harness, stored, monkeypatch):
    monkeypatch.setenv("HARNESS_CHECKPOINT_SECONDS", "0")
    write_puppet()
    Path("order.txt").write_text("9 8 7 6 5 4 3 2 1 0")
    run = ("run", *PUPPET_RUN, "--set", "order=order.txt", "--gpus", 2)
    harness(*run, "--results", "unbroken")
    trained = len(notes("batch"))
    Path("notes.jsonl").unlink()

    write_puppet(hold=True)
    assert "Submitted 1 job" in harness(*run, *SLURM)
    for name in ("puppet.py", "strings.py", "order.txt"):
        Path(name).write_text("edited since")
    Path("harness.py").write_text("raise SystemExit('a checkout in the working folder')")
    (job,) = queue()
    until(lambda: len(notes("midway")) == 2)
    until(lambda: re.search(rf"running +1/5 +job {job} +step 2, train epoch 2/3, .* left", harness("status")))

    slurm("scancel", "--signal=USR2", job)
    until(lambda: "1 queued" in harness("status"))
    until(lambda: len(notes("midway")) == 4)
    slurm("scontrol", "requeue", job)
    until(lambda: queue() == {job: "PENDING"})
    release()
    until(lambda: not queue())

    assert numbers(stored()) == numbers(stored("unbroken"))
    assert len(notes("batch")) == trained, "no epoch was trained twice"
    (record,), (unbroken,) = stored().values(), stored("unbroken").values()
    assert [entry.ranks for entry in record.provenance] == [2, 2, 2]
    assert (record.digests, record.class_order[0]) == (unbroken.digests, 9)
    assert "1 stopped" in harness("status")


def test_a_failed_supernet_cancels_its_gate_and_nothing_else(harness, stored):
    output = harness("run", *ONE_DIVERGES, *SLURM, "--wait", fails=True)
    assert output.count("became NaN or infinite") == 1
    assert "1 job built on that did not start" in output
    steps = {(key[0], "e+30" in key[1]): len(record.steps) for key, record in stored().items()}
    assert steps == {("supernet", False): 2, ("mctd", False): 2, ("supernet", True): 0, ("mctd", True): 0}
    until(lambda: not queue())
    status = harness("status")
    assert re.search(r"supernet .*e\+30.* failed .*became NaN or infinite", status)
    assert re.search(r"mctd .*e\+30.* cancelled", status)


def test_a_second_submission_adds_only_what_is_new_and_cancel_takes_dependents(harness):
    run = ("run", *SMOKE, "--seeds", 2, *SLURM, "--setup", "sleep 600")
    assert "Submitted 4 jobs" in harness(*run)
    first = queue("%E")
    supernets = sorted(job for job in first if "_" in job)
    assert len(supernets) == 2
    assert sorted(re.findall(r"afterok:([\d_]+)", " ".join(first.values()))) == supernets
    assert "Submitted 0 jobs; 4 already queued" in harness(*run)
    assert queue().keys() == first.keys()

    assert "Submitted 4 jobs" in harness(*run, "--set", "gate.epochs=2,3")
    arrays = {job.partition("_")[0]: needs for job, needs in queue("%E").items() if job not in first}
    assert sorted(re.findall(r"afterok:([\d_]+)", " ".join(arrays.values()))) == supernets

    until(lambda: "2 running, 6 queued" in harness("status"))
    assert "Cancelled 4 SLURM jobs" in harness("cancel", "--method", "supernet", "--seed", 0)
    assert "1 running, 3 queued, 4 cancelled" in harness("status")
    assert "Submitted 2 jobs, each with a time limit of 4.0 h; 2 already queued" in harness(*run)
    assert "Cancelled 6 SLURM jobs" in harness("cancel")
    until(lambda: not queue())
    assert "8 cancelled" in harness("status")


def test_a_cap_on_queued_jobs_is_filled_and_topped_up(harness):
    run = ("run", *SMOKE, "--method", "supernet", "--seeds", 5, *SLURM, "--setup", "echo No such module; false")
    with at_most_queued(3):
        output = harness(*run, *HELD)
        assert "Submitted 3 jobs" in output
        assert "2 jobs left for later" in output
        assert "Submitted 0 jobs; 3 already queued" in harness(*run, *HELD)
        slurm("scontrol", "release", ",".join(queue()))
        output = harness(*run, "--wait", fails=True)
    assert "seed 0 and 4 more failed: The setup command failed: echo No such module; false" in output
    assert "No such module" in harness("logs", "--seed", 4)


def test_max_parallel_holds_across_arrays(harness):
    setup = "mkdir busy || touch overlap; echo >> starts; sleep 1.5; rmdir busy; false"
    methods = ("--method", "supernet", "--method", "der")
    harness("run", *SMOKE, *methods, "--seeds", 2, *SLURM, "--max-parallel", 1, "--setup", setup, "--wait", fails=True)
    assert Path("starts").read_text() == "\n" * 4
    assert not Path("overlap").exists()


def test_a_job_that_is_given_no_gpu_does_not_train_on_the_cpu(harness, stored):
    no_gpu = ("--device", "auto", "--sbatch", "gpus-per-node=0", "--setup", "export CUDA_VISIBLE_DEVICES=")
    output = harness("run", *SMOKE, "--method", "supernet", "--seeds", 1, *SLURM, *no_gpu, "--wait", fails=True)
    assert "can use 0" in output
    assert not stored()["supernet", "", 0].provenance


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (("--partition", "nowhere"), "invalid partition specified: nowhere"),
        (("--mem", "9T"), "Memory specification can not be satisfied"),
        (("--device", "auto"), "gres"),
        (("--sbatch", "no-such-option"), "no-such-option"),
    ],
)
def test_a_refusal_gives_the_reason_once_and_queues_nothing(harness, options, reason):
    output = harness("run", *SMOKE, "--seeds", 2, *SLURM, *options, fails=True)
    assert output.count("Error: ") == 1
    assert reason in output.partition("--time=240): ")[2]
    assert not queue()
    assert not list(Path("results/slurm").glob("*/code"))
    assert "4 not started" in harness("status")


def test_without_a_controller_every_command_ends_with_the_reason(harness, cluster, tmp_path, monkeypatch):
    harness("run", *SMOKE, "--seeds", 1, *SLURM, *HELD)
    # The cluster's own clients, sent to a port of its private network on which nothing listens.
    config = (cluster / "slurm.conf").read_text().replace("MessageTimeout=5", "MessageTimeout=1")
    (tmp_path / "slurm.conf").write_text(f"{config}SlurmctldPort=6999\n")
    shutil.copytree(cluster / "bin", tmp_path / "bin")
    for client in (tmp_path / "bin").iterdir():
        client.write_text(client.read_text().replace(str(cluster), str(tmp_path)))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
        assert "Unable to contact" in harness("run", *SMOKE, *SLURM, "--results", "other", fails=True)
        assert "Unable to contact" in harness("run", *SMOKE, "--seeds", 1, *SLURM, fails=True)
        assert "Unable to contact" in harness("cancel", fails=True)
        assert re.search(r"Unable to contact.*2 submitted", harness("status"), re.DOTALL)
    assert len(queue()) == 2
