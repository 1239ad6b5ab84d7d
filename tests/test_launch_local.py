import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from launching import ONE_DIVERGES, PUPPET_RUN, SMOKE, background_run, has_ended, notes, numbers, until, write_puppet

from harness.errors import HarnessError
from harness.launch import process
from harness.launch.graph import Graph
from harness.launch.local import Layout
from harness.plan import Job
from harness.store import Store
from harness.sweep import requested_runs


def graph_of(*settings, seeds=2):
    runs = requested_runs(["digits_b0s5"], [], [], settings, "smoke", range(seeds))
    return Graph([Job(run, Path()) for run in runs])


def test_children_wait_for_their_parent_and_first_seeds_go_first():
    graph = graph_of(seeds=3)
    first, second = graph.take(), graph.take()
    assert [(job.run.method.name, job.run.seed) for job in (first, second)] == [("supernet", 0), ("supernet", 1)]
    graph.finish(first, None)
    assert graph.take().run.parent == first.run
    assert graph.take().run.seed == 2
    assert graph.take() is None


def test_a_job_that_another_command_trains_goes_last(tmp_path):
    jobs = [Job(run, tmp_path) for run in requested_runs(["digits_b0s5"], [], [], [], "smoke", range(2))]
    graph, taken = Graph(jobs), []
    with Store(tmp_path).folder(jobs[0].run.key).lock():
        while job := graph.take():
            taken.append((job.run.method.name, job.run.seed))
            graph.finish(job, None)
    assert taken == [("supernet", 1), ("mctd", 1), ("supernet", 0), ("mctd", 0)]


@pytest.mark.parametrize("layout", [(), ("--jobs", 2), ("--gpus", 2)], ids=["alone", "pool", "ranks"])
def test_a_job_that_another_command_locks_a_moment_sooner_goes_last(harness, stored, monkeypatch, layout):
    take, seeds, other_command = Graph.take, [], ExitStack()

    def take_in_a_race(graph):
        if job := take(graph):
            if not seeds:
                other_command.enter_context(Store(job.results).folder(job.run.key).lock())
            elif job.run.seed == 0:
                other_command.close()
            seeds.append(job.run.seed)
        return job

    monkeypatch.setattr(Graph, "take", take_in_a_race)
    (give_up := threading.Timer(60, other_command.close)).start()
    try:
        harness("run", "--protocol", "digits_b0s5", "--scale", "smoke", "--method", "finetune", "--seeds", 2, *layout)
    finally:
        give_up.cancel()
    assert seeds == [0, 1, 0]
    assert [record.finished for record in stored().values()] == [True, True]


def test_seeds_that_were_run_apart_are_those_of_one_command(harness, stored):
    command = ["run", "--protocol", "digits_b0s5", "--scale", "smoke", "--method", "finetune"]
    harness(*command, "--seed", 2, "--seed", 1, "--seed", 2)
    harness(*command, "--seeds", 3, "--results", "whole")
    apart, whole = (
        {seed: [step.outputs for step in record.steps] for (_, _, seed), record in stored(store).items()}
        for store in ("results", "whole")
    )
    assert apart == {seed: whole[seed] for seed in (1, 2)}
    assert "one or the other" in harness(*command, "--seeds", 3, "--seed", 1, fails=True)


def test_a_failure_drops_its_descendants_and_nothing_else():
    graph = graph_of("gate.zeta=0.123")
    graph.finish(graph.take(), "No luck.")
    while job := graph.take():
        assert job.run.seed == 1
        graph.finish(job, None)
    assert not graph.busy
    with pytest.raises(HarnessError, match=r"supernet seed 0 failed: No luck.\n2 jobs built on that did not start"):
        graph.failures.check()


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("device", "jobs", "gpus", "seats"),
    [
        ("auto", None, None, "0 1 2 3"),
        ("cuda", 6, None, "0 1 2 3 0 1"),
        ("auto", None, 2, "0+1 2+3"),
        ("auto", None, 3, "0+1+2"),
        ("cuda:2", None, None, "2"),
        ("cuda:2", 2, None, "2 2"),
        ("auto", None, 0, "cpu"),
        ("cpu", 2, 2, "cpu+cpu cpu+cpu"),
    ],
)
def test_layout(four_gpus, device, jobs, gpus, seats):
    assert " ".join(map("+".join, Layout.of(device, jobs, gpus).seats)).replace("cuda:", "") == seats


@pytest.mark.parametrize(("device", "gpus"), [("auto", 5), ("cuda:1", 2), ("cuda", 0)])
def test_impossible_layouts_are_refused(four_gpus, device, gpus):
    with pytest.raises(HarnessError, match="--gpus"):
        Layout.of(device, None, gpus)


def test_asking_for_a_gpu_never_gives_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(HarnessError, match="offers 0"):
        Layout.of("auto", None, 1)


def test_the_local_path_needs_no_submitit():
    code = "import sys, harness.cli, harness.launch.local, harness.launch.cluster; sys.exit('submitit' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_pool_gives_the_numbers_of_one_process(harness, stored):
    harness("run", *SMOKE, "--seeds", 2, "--steps", 2, "--jobs", 2)
    harness("run", *SMOKE, "--seeds", 2, "--steps", 2, "--results", "alone")
    assert len(stored()) == 4
    assert numbers(stored()) == numbers(stored("alone"))
    for results in ("results", "alone"):
        log = harness("logs", "--method", "mctd", "--seed", 1, "--results", results)
        assert "mctd seed 1: step 2/2" in log
        assert "seed 0" not in log


def test_a_pool_reuses_workers_splits_threads_and_outlives_a_killed_one(harness, stored, monkeypatch):
    write_puppet()
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    output = harness("run", *PUPPET_RUN, "--set", "act=die,a,b,c,d", "--jobs", 2, fails=True)
    assert "act=die" in output.partition("Error: ")[2]
    assert "killed by SIGKILL" in output
    assert {key[1].split()[0].split(",")[0]: len(record.steps) for key, record in stored().items()} == {
        f"act={act}": 1 if act == "die" else 3 for act in ("die", *"abcd")
    }
    assert len({note["pid"] for note in notes("midway")}) <= 3
    assert {note["threads"] for note in notes("midway")} == {1}
    assert all(has_ended(note["pid"]) for note in notes("midway"))
    assert "killed by SIGKILL" in harness("status", "--set", "act=die", "--set", "train.epochs=3")


def test_a_failed_supernet_stops_only_its_gate(harness, stored):
    output = harness("run", *ONE_DIVERGES, fails=True)
    assert output.count("became NaN or infinite") == 1
    assert "Traceback" not in output
    steps = {(key[0], "e+30" in key[1]): len(record.steps) for key, record in stored().items()}
    assert steps == {("supernet", False): 2, ("mctd", False): 2, ("supernet", True): 0, ("mctd", True): 0}


def test_an_unexpected_exception_stops_no_other_job_and_leaves_its_traceback(harness, stored, monkeypatch):
    run_job = process.run_job
    monkeypatch.setattr(process, "run_job", lambda job: run_job(job) if job.run.seed else {}["absent"])
    output = harness("run", *SMOKE, "--method", "supernet", "--seeds", 2, "--steps", 1, fails=True)
    assert "seed 0 failed: KeyError: 'absent'" in output
    assert "Traceback" not in output
    assert "Traceback" in harness("logs", "--seed", 0)
    assert len(stored()["supernet", "", 1].steps) == 1


def test_an_edit_during_a_run_does_not_relabel_the_code_that_was_loaded(harness, stored, monkeypatch):
    source = "from harness.mctd.supernet import Supernet\nclass Mine(Supernet): ...\n"
    for name in ("first.py", "second.py"):
        Path(name).write_text(source)
    run_job = process.run_job
    monkeypatch.setattr(process, "run_job", lambda job: (run_job(job), Path("second.py").write_text(f"{source}x = 1")))
    harness("run", *SMOKE, "--seeds", 1, "--steps", 1, "--method", "first.py", "--method", "second.py")
    assert stored()["second.py", "", 0].digests == stored()["first.py", "", 0].digests


@pytest.mark.parametrize(("jobs", "how"), [(1, "cancel"), (2, "cancel"), (2, "ctrl-c"), (2, "kill")])
def test_stopping_a_run_leaves_no_process_behind(harness, jobs, how):
    write_puppet(hold=True)
    with background_run(*PUPPET_RUN, "--jobs", jobs) as command:
        (held,) = until(lambda: notes("midway"))
        assert (held["pid"] == command.pid) == (jobs == 1)
        assert "1 running" in harness("status")
        if how == "cancel":
            assert "Cancelled 1 local command" in harness("cancel")
        elif how == "ctrl-c":
            os.killpg(command.pid, signal.SIGINT)
        else:
            command.kill()
        output = command.communicate(timeout=60)[1]
        until(lambda: has_ended(held["pid"]), seconds=30)
    assert "Traceback" not in output
    assert "1 interrupted" in harness("status")
    if how != "kill":
        assert command.returncode == 130
        assert output.endswith("Repeat the command to go on from the last checkpoint.\n")


def test_slurm_options_do_not_start_a_local_run_by_accident(tmp_path, monkeypatch):
    from harness.cli.executors import uses_slurm

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert not uses_slurm(None, None, {"partition": None})
    with pytest.raises(HarnessError, match="Only SLURM takes --partition, and this machine has no sbatch"):
        uses_slurm(None, None, {"partition": "gpu"})
    (tmp_path / "sbatch").touch(0o755)
    assert uses_slurm(None, None, {})
    assert not uses_slurm("local", None, {})
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert not uses_slurm(None, None, {})


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux")
@pytest.mark.parametrize(
    ("own", "spins"), [({}, 10000), ({"GOMP_SPINCOUNT": "5"}, 5), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_waiting_threads_soon_give_up_their_core(own, spins):
    env = {name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    command = [sys.executable, "-m", "harness", "run", "--executor", "local"]
    done = subprocess.run(command, env=env | own | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
