"""No work is lost, none is done twice, and none that is stale is used."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fake_data import write_folder

from harness import plan, provenance
from harness.errors import HarnessError
from harness.spec.run import RunKey
from harness.store import RunFolder, Store, attempts
from harness.train import runner
from harness.train.step import Step
from harness.train.update import Update

EPOCHS = ["--set", "train.epochs=3", "--set", "heads.epochs=2", "--set", "gate.epochs=3"]
SUPERNET = ["run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1, "--method", "supernet", *EPOCHS[:4]]
RUN = ["run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1, *EPOCHS]


def numbers(root):
    return {
        record.key: [(step.outputs, step.top1, step.rules) for step in record.steps]
        for _, record in Store(Path(root)).read()[0]
    }


def folder_of(method, root="results"):
    return next(folder for folder, record in Store(Path(root)).read()[0] if record.method == method)


def damage(path):
    content = bytearray(path.read_bytes())
    content[-10] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    from conftest import invoke

    root = tmp_path_factory.mktemp("unbroken")
    invoke(*RUN, "--results", root)
    return root


@pytest.fixture
def updates(monkeypatch):
    """Counts updates, and presses Ctrl-C at the counts in `updates.stops`."""
    update = Update.__call__

    def counted(self, batch):
        counted.count += 1
        if counted.count in counted.stops:
            raise KeyboardInterrupt
        update(self, batch)

    counted.count, counted.stops = 0, ()
    monkeypatch.setattr(Update, "__call__", counted)
    monkeypatch.setenv("HARNESS_CHECKPOINT_SECONDS", "0")
    return counted


ALL_UPDATES = 5 * 3 + 4 * 2 + 5 * 3


def test_interrupted_in_every_other_epoch_it_repeats_nothing_and_ends_the_same(harness, unbroken, updates):
    updates.stops = range(2, 2 * ALL_UPDATES, 2)
    for _ in updates.stops:
        assert "Repeat the" in harness(*RUN, fails=True)
    harness(*RUN)
    assert updates.count == ALL_UPDATES + len(updates.stops)
    assert numbers("results") == numbers(unbroken)
    assert folder_of("mctd").epochs() == folder_of("mctd", unbroken).epochs()


def start(*arguments):
    command = [sys.executable, "-m", "harness", *map(str, arguments), "--executor", "local", "--device", "cpu"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_killed_at_random_moments_it_ends_the_same(harness, unbroken, monkeypatch):
    monkeypatch.setenv("HARNESS_CHECKPOINT_SECONDS", "0")
    rng = random.Random(0)
    for _ in range(5):
        with start(*RUN) as process:
            next((line for line in process.stderr if "top-1" in line), None)
            time.sleep(rng.uniform(0, 0.15))
            process.kill()
    harness(*RUN)
    assert numbers("results") == numbers(unbroken)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_stops_cleanly_and_says_how_to_go_on(harness):
    with start("run", "--protocol", "digits_b0s5", "--seeds", 1) as process:
        next(line for line in process.stderr if "top-1" in line)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert (process.returncode, "Repeat the" in rest, "Traceback" in rest) == (130, True, False)
    assert "interrupted" in harness("status")


def test_two_processes_train_each_stage_once(harness, unbroken):
    processes = [start(*RUN), start(*RUN)]
    lines = [line for process in processes for line in process.communicate()[1].splitlines() if "top-1" in line]
    assert [process.returncode for process in processes] == [0, 0]
    assert len(lines) == len(set(lines)) == 10
    assert numbers("results") == numbers(unbroken)


def test_steps_stops_and_a_later_run_goes_on(harness, unbroken, updates):
    harness(*RUN, "--steps", 2)
    assert [len(steps) for steps in numbers("results").values()] == [2, 2]
    assert folder_of("mctd").record().average() is None
    harness(*RUN)
    harness(*RUN)
    assert (updates.count, numbers("results")) == (ALL_UPDATES, numbers(unbroken))
    assert folder_of("mctd").weights_steps() == [5]


def test_a_store_resumes_after_it_is_moved(harness, unbroken):
    harness(*RUN, "--steps", 2)
    shutil.move("results", "else where")
    harness(*RUN, "--results", "else where")
    assert numbers("else where") == numbers(unbroken)


def test_a_damaged_checkpoint_costs_only_its_step(harness, unbroken, updates):
    updates.stops = [3 + 5 + 3]
    harness(*RUN, fails=True)
    damage(folder_of("supernet").checkpoint_file)
    assert "step 3 starts again" in harness(*RUN)
    assert (updates.count, numbers("results")) == (ALL_UPDATES + 3, numbers(unbroken))


@pytest.mark.parametrize(("method", "cost"), [("supernet", 5), ("mctd", 3)])
def test_damaged_weights_cost_only_their_step(harness, unbroken, updates, method, cost):
    harness(*RUN, "--steps", 3)
    damage(folder_of(method).weights_file(3))
    assert "going on from step 3" in harness(*RUN)
    assert (updates.count, numbers("results")) == (ALL_UPDATES + cost, numbers(unbroken))


def test_a_damaged_early_branch_is_retrained_from_its_step(harness, unbroken):
    harness(*RUN, "--steps", 3)
    damage(folder_of("supernet").weights_file(2))
    assert "going on from step 2" in harness(*RUN)
    assert numbers("results") == numbers(unbroken)


@pytest.mark.parametrize(
    "spoil",
    [lambda text: "", lambda text: text[:200], lambda text: "[]", lambda text: text.replace('"top1": ', '"top1": 1')],
)
def test_a_damaged_record_gives_no_number_and_is_rebuilt_without_training(harness, unbroken, updates, spoil):
    shutil.copytree(unbroken, "results")
    path = folder_of("mctd").record_file
    path.write_text(spoil(path.read_text()))
    assert [key.method for key in numbers("results")] == ["supernet"]
    assert "Rebuilt" in harness(*RUN)
    assert (updates.count, numbers("results")) == (0, numbers(unbroken))


def test_a_lost_supernet_is_not_retrained_under_its_gates_unasked(harness, unbroken):
    shutil.copytree(unbroken, "results")
    harness("clean", "--yes")
    folder_of("supernet").record_file.write_text("{")
    assert "damaged record" in harness(*RUN, fails=True)
    assert "2 to train" in harness(*RUN, "--force")


def test_a_record_from_a_later_release_is_left_alone(harness, unbroken):
    shutil.copytree(unbroken, "results")
    path = folder_of("mctd").record_file
    path.write_text(newer := path.read_text().replace('"format": 1', '"format": 2'))
    assert "Upgrade" in harness(*RUN, "--force", fails=True)
    assert path.read_text() == newer


def test_a_gate_that_meets_damaged_supernet_weights_says_so(harness, unbroken):
    shutil.copytree(unbroken, "results")
    damage(folder_of("supernet").weights_file(2))
    other = [*RUN, "--set", "gate.tau=2"]
    assert "weights-002.safetensors is damaged" in harness(*other, fails=True)
    assert "no longer has the weights" in harness(*other, fails=True)
    harness(*other, "--force")
    assert [len(steps) for steps in numbers("results").values()] == [5, 5]


@pytest.mark.parametrize("full_from", [9, 14, 23, 40])
def test_a_full_disk_costs_no_finished_work(harness, unbroken, monkeypatch, full_from):
    writes = []

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) >= full_from:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setenv("HARNESS_CHECKPOINT_SECONDS", "0")
        patch.setattr(os, "fsync", fsync)
        assert "No space left on device" in harness(*RUN, fails=True)
    assert not list(Path("results").rglob("*.partial"))
    assert all(steps == numbers(unbroken)[key][: len(steps)] for key, steps in numbers("results").items())
    harness(*RUN)
    assert numbers("results") == numbers(unbroken)


@pytest.mark.parametrize("phase", ["train", "gate"])
def test_a_nan_loss_fails_the_run_and_gives_no_number(harness, phase):
    assert "NaN" in harness(*RUN, "--set", f"{phase}.lr=1e30", fails=True)
    folder = folder_of("supernet" if phase == "train" else "mctd")
    assert (folder.record().steps, folder.state(folder.record())) == ([], "failed")


def test_of_three_seeds_only_the_failed_one_reruns(harness, monkeypatch, updates):
    command = ["run", "--protocol", "digits_b0s5", "--scale", "smoke", "--method", "der"]
    train = runner._Stage.train

    def failing(stage):
        if stage._run.seed == 1:
            raise HarnessError("a fault")
        return train(stage)

    with monkeypatch.context() as patch:
        patch.setattr(runner._Stage, "train", failing)
        harness(*command, fails=True)
    status = [line for line in harness("status").splitlines() if "der" in line]
    assert [("done" in line, "failed" in line) for line in status] == [(True, False), (False, True), (True, False)]
    assert "n=2" in harness("compare", "der")
    before = updates.count
    assert "1 to train, 2 already done" in harness(*command)
    assert updates.count - before == before / 2


@pytest.fixture
def edit_code(monkeypatch):
    def edit(method):
        digest = plan.code_digest
        for module in (plan, provenance):
            monkeypatch.setattr(module, "code_digest", lambda ref: "edited" if ref.name == method else digest(ref))

    return edit


def test_work_by_other_code_needs_force_or_reuse(harness, edit_code):
    harness(*RUN, "--steps", 2)
    edit_code("mctd")
    refusal = harness(*RUN, fails=True)
    assert all(word in refusal for word in ("other code", "--force", "--reuse"))
    assert "supernet" not in refusal
    harness(*RUN, "--reuse")
    assert len(folder_of("mctd").record().digests) == 2


def test_force_sets_aside_a_supernet_with_every_gate_on_it(harness, edit_code):
    harness(*RUN, "--steps", 1, "--set", "gate.tau=1,2", "--set", "gate.zeta=4")
    before = {path.read_bytes() for path in Path("results").rglob("record.json")}
    edit_code("supernet")
    assert "also sets aside 4 other runs" in harness(*SUPERNET, fails=True)
    assert "also sets aside 4 other runs" in harness(*SUPERNET, "--force", "--dry-run")
    harness(*SUPERNET, "--steps", 1, "--force")
    assert [key.method for key in numbers("results")] == ["supernet"]
    assert {path.read_bytes() for path in Path("results/set-aside").rglob("record.json")} == before
    assert len(before) == 5


def test_force_moves_nothing_while_a_run_that_it_would_move_is_training(harness, edit_code):
    harness(*RUN, "--steps", 1)
    before = numbers("results")
    edit_code("supernet")
    with folder_of("mctd").lock():
        assert f"being trained by process {os.getpid()}" in harness(*SUPERNET, "--force", fails=True)
    assert numbers("results") == before
    assert not Path("results/set-aside").exists()


@pytest.mark.parametrize(
    ("change", "cause"), [("image", "other data"), ("protocol", "another protocol"), ("order", "class order")]
)
def test_other_input_under_the_same_name_is_never_reused(harness, tmp_path, change, cause):
    write_folder(tmp_path / "images")
    Path("mine.toml").write_text(fields := 'dataset = "images"\nbase = 2\nincrement = 2\nmemory = 8\n')
    Path("order.txt").write_text("0 1 2 3")
    command = [
        "run",
        "--protocol",
        "mine.toml",
        "--scale",
        "smoke",
        "--seeds",
        1,
        "--set",
        "order=order.txt",
        "--steps",
        1,
    ]
    harness(*command)
    if change == "image":
        min(tmp_path.glob("images/train/*/*")).unlink()
    elif change == "protocol":
        Path("mine.toml").write_text(fields.replace("8", "4"))
    else:
        Path("order.txt").write_text("3 2 1 0")
    assert cause in harness(*command, "--reuse", fails=True)
    assert "2 to train" in harness(*command, "--force")


def test_a_gate_is_not_paired_with_a_retrained_supernet(harness, monkeypatch):
    harness(*RUN, "--steps", 2)
    shutil.rmtree(folder_of("supernet").path)
    with monkeypatch.context() as patch:
        patch.setattr(Update, "set_rate", lambda update, rate: update._rate.fill_(rate / 2))
        harness(*SUPERNET)
    assert "another training of supernet" in harness(*RUN, fails=True)


def test_a_dry_run_lists_jobs_and_costs_and_changes_nothing(harness, monkeypatch):
    harness(*SUPERNET)
    files = sorted(Path().rglob("*"))
    monkeypatch.delattr(Step, "fit")
    lines = harness(*RUN, "--dry-run").splitlines()
    assert (lines[2].endswith("done"), lines[3].endswith("train steps 1-5")) == (True, True)
    paper = harness("run", "--protocol", "cifar100_b0s50", "--seeds", 1, "--dry-run", "--data", "nowhere")
    # Worked out by hand: 1,208 PFLOP without the head retraining, and 50 branches of 44.7 MB.
    compute, unit, disk, disk_unit = paper.splitlines()[-1].split()[-4:]
    assert (float(compute), unit, float(disk), disk_unit) == (
        pytest.approx(1.25, abs=0.05),
        "EFLOP",
        pytest.approx(2.4, abs=0.2),
        "GB",
    )
    assert sorted(Path().rglob("*")) == files


def test_a_paper_scale_run_on_a_cpu_says_at_once_how_long_it_takes(harness, tmp_path):
    (tmp_path / "data/cifar100/train").mkdir(parents=True)
    (tmp_path / "data/cifar100/test").mkdir()
    first_line = harness("run", "--protocol", "cifar100_b0s50", "--data", "data", fails=True).splitlines()[0]
    assert all(word in first_line for word in ("EFLOP", "days", "--scale small"))


def test_a_lock_on_another_host_blocks_until_its_lease_ends(tmp_path):
    folder = Store(tmp_path).folder(RunKey("p", "smoke", "m", "", 0))
    first = folder.lock()
    assert folder.lock() is None
    path = folder.path / "attempts" / "1.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "another node", "pid": 2**22 + 1}))
    assert (folder.lock(), folder.attempt().state) == (None, "running")
    os.utime(path, (0, time.time() - attempts.LEASE_SECONDS - 1))
    assert folder.attempt().state == "interrupted"
    assert RunFolder(folder.path).lock() is not None
    with pytest.raises(HarnessError, match="taken over"):
        first.confirm()


def test_show_and_list(harness, unbroken):
    shown = harness("show", "--results", unbroken, *EPOCHS)
    record = folder_of("mctd", unbroken).record()
    expected = ["gate.zeta", record.provenance[0].code, "torch", "test top-1", f"Avg top-1 {record.average():.2f}"]
    assert all(text in shown for text in expected)
    assert "No run" in harness("show", "--results", unbroken, fails=True)
    listed = harness("list")
    assert all(text in listed for text in ("87,0,52", "58,30,93", "71,54,45", "Dynamically Expandable", "temperature"))
