"""One job on two CPU ranks over gloo."""

from pathlib import Path

from launching import PUPPET_RUN, background_run, has_ended, notes, numbers, release, until, write_puppet

BOTH = (*PUPPET_RUN, "--method", "mctd", "--method", "der", "--set", "train.batch_size=4")


def batches(rank):
    return [(note["step"], note["phase"], note["labels"]) for note in notes("batch") if note["rank"] == rank]


def learnt(rank):
    return [(note["memory"], note["weights"]) for note in notes("learnt") if note["rank"] == rank]


def test_two_ranks_share_one_batch_and_one_memory_and_resume_exactly(harness, stored, monkeypatch):
    write_puppet()
    harness("run", *BOTH, "--results", "one")
    alone, memory_alone = batches(0), [len(memory) for memory, _ in learnt(0)]
    Path("notes.jsonl").unlink()

    harness("run", *BOTH, "--gpus", 2, "--results", "two")
    assert len(learnt(0)) == 3
    assert learnt(0) == learnt(1)
    assert [len(memory) for memory, _ in learnt(0)] == memory_alone
    assert len(alone) > 9
    for whole, first, second in zip(alone, batches(0), batches(1), strict=True):
        assert (first, second) == ((*whole[:2], whole[2][0::2]), (*whole[:2], whole[2][1::2]))
    for key, record in stored("two").items():
        assert [entry.ranks for entry in record.provenance] == [2]
        assert [step.memory for step in record.steps] == [step.memory for step in stored("one")[key].steps]
    assert harness("logs", "--method", "der", "--results", "two").count("step 3/3") == 1
    Path("notes.jsonl").unlink()

    monkeypatch.setenv("HARNESS_CHECKPOINT_SECONDS", "0")
    write_puppet(hold=True)
    with background_run(*BOTH, "--gpus", 2):
        until(lambda: len(notes("midway")) == 2)
    until(lambda: all(has_ended(note["pid"]) for note in notes("midway")))
    release()
    harness("run", *BOTH, "--gpus", 2)
    assert len(batches(0)) == len(alone), "the epochs before the checkpoint are not trained again"
    assert numbers(stored()) == numbers(stored("two"))


def test_a_failure_on_the_second_rank_is_the_one_reported(harness, stored):
    write_puppet()
    output = harness("run", *PUPPET_RUN, "--set", "act=second_rank_fails,well", "--gpus", 2, fails=True)
    assert "failed: Only the second rank knows this." in output
    assert "Only the second rank knows this." in harness("status")
    assert sorted(len(record.steps) for record in stored().values()) == [1, 3]
