"""What jobs ask SLURM for, and when they requeue themselves. No cluster is needed."""

import subprocess
import sys
import time

import pytest

from harness.errors import HarnessError
from harness.launch.cluster import Cluster, check_slurm
from harness.launch.snapshot import Snapshot
from harness.launch.task import MOST_STALLS, Task
from harness.plan import Job
from harness.provenance import git_commit
from harness.spec.digest import code_digest
from harness.store import Store
from harness.store.submissions import Batch
from harness.sweep import requested_runs


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CONFIG", str(tmp_path / "slurm.toml"))
    return tmp_path / "slurm.toml"


def run_of(protocol="digits_b0s5", method="supernet", *settings):
    return requested_runs([protocol], [method], [], settings, "smoke", [0])[-1]


def options(protocol="digits_b0s5", device="auto", **given):
    return Cluster.of(given, device).options(run_of(protocol))


def test_resources_follow_the_dataset_and_the_ranks():
    assert options() == {"gpus-per-node": 1, "cpus-per-task": 1, "mem": "4G"}
    assert options("cifar100_b0s10") == {"gpus-per-node": 1, "cpus-per-task": 4, "mem": "16G"}
    assert options("imagenet100_b0s10", gpus=4) == {"gpus-per-node": 4, "cpus-per-task": 12, "mem": "128G"}
    assert options(gpus=0) == options(device="cpu") == {"cpus-per-task": 1, "mem": "4G"}
    assert Cluster.of({"gpus": 4}, "auto").ranks(run_of("digits_b0s5", "mctd", "gate.zeta=0.123")) == 1


def test_pass_through_options_replace_the_defaults_that_they_contradict():
    given = ("--gres=gpu:a100:1", "mem_per_cpu 2G", "exclusive")
    assert options(sbatch=given) == {"cpus-per-task": 1, "gres": "gpu:a100:1", "mem-per-cpu": "2G", "exclusive": True}


def test_the_command_line_overrules_the_config_file(config):
    config.write_text(
        '\ufeffpartition = "long"\naccount = 1234\ngpus = 2\nmax-parallel = 8\ntime = "2h"\n'
        'setup = "module load cuda"\nsbatch = ["mem-per-gpu=9G"]\n'
    )
    cluster = Cluster.of({"partition": "short", "gpus": 0, "qos": None, "mem": "1G", "setup": ("true",)}, "auto")
    assert cluster.options(run_of()) == {"partition": "short", "account": "1234", "cpus-per-task": 1, "mem": "1G"}
    assert (cluster.time, cluster.max_parallel, cluster.setup) == (120, 8, ("module load cuda", "true"))
    assert Cluster.of({}, "cpu").ranks(run_of()) == 1


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1.5h", 90), ("2d", 2880), ("30:01", 31), ("4:00:00", 240), ("1-12", 2160), ("1-0:30:00", 1470)],
)
def test_times_are_read_as_sbatch_reads_them(text, minutes):
    assert Cluster.of({"time": text}, "auto").time == minutes


@pytest.mark.parametrize(("text", "sent"), [("16G", "16G"), ("16 gb", "16G"), ("1.5G", "1536M"), ("4000", "4000M")])
def test_memory(text, sent):
    assert options(mem=text)["mem"] == sent


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"time": "0"}, "--time must be a time"),
        ({"time": "soon"}, "--time must be a time"),
        ({"mem": "32"}, "--mem must be an amount with its unit"),
        ({"partition": "a\nb"}, "--partition must be one line"),
        ({"sbatch": ("-p gpu",)}, "long options"),
        ({"sbatch": ("time=5",)}, "Use --time"),
        ({"sbatch": ("dependency=afterok:1",)}, "cannot set dependency"),
    ],
)
def test_bad_options_are_named(given, message):
    with pytest.raises(HarnessError, match=message):
        Cluster.of(given, "auto")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('partiton = "a"', "Did you mean 'partition'"),
        ("partition = gpu", "not valid TOML"),
        ('gpus = "two"', "whole number"),
        ("time = 04:00:00", "quotes"),
        ("setup = 3", "list of them"),
    ],
)
def test_faults_in_the_config_file_are_named(config, text, message):
    config.write_text(text)
    with pytest.raises(HarnessError, match=f"slurm.toml.*{message}"):
        Cluster.of({}, "auto")


def test_a_store_that_slurm_would_misread_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(HarnessError, match="no sbatch"):
        check_slurm(tmp_path)
    for name in ("sbatch", "srun"):
        (tmp_path / name).touch(0o755)
    with pytest.raises(HarnessError, match="has '%' in it"):
        check_slurm(tmp_path / "10%job")


def test_a_job_requeues_for_as_long_as_it_saves_work(tmp_path):
    store, run = Store(tmp_path), run_of()
    task = Task(Job(run, tmp_path), Batch.new(store), on_cpu=True, cpus=1, minutes=60)
    store.folder(run.key).weights_file(1).parent.mkdir(parents=True)

    def requeued(task, *, after_minutes, saves_step=None):
        task._start = time.monotonic() - 60 * after_minutes, task._saved_work()
        if saves_step:
            store.folder(run.key).weights_file(saves_step).touch()
        return task.checkpoint().function

    for step in range(1, 10):
        for _ in range(MOST_STALLS - 1):
            task = requeued(task, after_minutes=58)
        task = requeued(task, after_minutes=2)
        task = requeued(task, after_minutes=58, saves_step=step)
    for _ in range(MOST_STALLS - 1):
        task = requeued(task, after_minutes=58)
    with pytest.raises(HarnessError, match="Raise --time"):
        requeued(task, after_minutes=58)


def test_a_snapshot_is_a_whole_package_with_the_same_digest_and_commit(tmp_path):
    Snapshot(tmp_path / "code")
    code = (
        "import sys, harness.launch.task; assert 'torch' not in sys.modules\n"
        "from harness import baselines, protocols, provenance; from harness.spec import digest, methods\n"
        "assert all(module.__file__.startswith(sys.argv[1]) for module in (baselines, protocols, provenance))\n"
        "print(digest.code_digest(methods.find_method('der')), provenance.git_commit())"
    )
    command = [sys.executable, "-c", code, str(tmp_path)]
    output = subprocess.run(command, cwd=tmp_path / "code", capture_output=True, text=True, check=True).stdout
    assert output.split() == [code_digest(run_of(method="der").method), str(git_commit())]
    assert (tmp_path / "code/harness/protocols/class_orders.json").is_file()
