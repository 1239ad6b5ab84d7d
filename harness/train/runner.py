"""Trains one stage, step by step, from wherever the store left off."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from harness.cost import exemplar_quota, work_by_step
from harness.data.dataset import Dataset
from harness.data.images import ImageSet, in_arrival_order, prepare
from harness.errors import HarnessError
from harness.mctd.diagnostics import describe
from harness.plan import Job, fresh_record, open_data
from harness.progress import ProgressDisplay, say
from harness.provenance import provenance
from harness.spec.methods import describe_failure
from harness.spec.run import Run
from harness.store import StepResult, Store
from harness.store.tensors import checksum_of, write_tensors
from harness.train.devices import PRECISIONS, find_device, find_precision, use_device
from harness.train.feed import Feed
from harness.train.ledger import Ledger, open_ledger
from harness.train.method import Outputs, add_task
from harness.train.network import mixed_precision, snapshot
from harness.train.parents import StoredStage
from harness.train.persistence import only_values_change
from harness.train.scoring import score
from harness.train.seeding import seed_globals
from harness.train.step import Step, StepContext, place_on
from harness.train.weights import freeze_branches, load_step, new_method, save_step


def run_job(job: Job) -> None:
    """Trains `job` to its end, or raises. With torch.distributed initialised, every rank calls this."""
    run, label = job.run, str(job.run.key)
    with open_ledger(job, lambda text: say(label, text)) as ledger, _blaming_users_file(run):
        use_device(device := find_device(job.device))
        dataset = open_data(run, job.data)
        ledger.start_from(fresh_record(run, dataset))
        last = min(len(ledger.record.tasks), job.steps or len(ledger.record.tasks))
        if len(ledger.record.steps) >= last:
            ledger.commit()
            return
        precision = find_precision(run.recipe["precision"], device)
        ledger.begin(provenance(run.method, len(ledger.record.steps) + 1, device, precision))
        dataset = prepare(dataset, smoke=run.scale == "smoke", validate=run.recipe["validate"])
        with mixed_precision(PRECISIONS[precision]):
            stage = _Stage(job, ledger, dataset, device, last)
            with closing(stage.display):
                while len(ledger.record.steps) < last:
                    stage.display.step(stage.rescore() if run.readout else stage.train())


@contextmanager
def _blaming_users_file(run: Run) -> Iterator[None]:
    try:
        yield
    except (HarnessError, OSError):
        raise
    except torch.OutOfMemoryError as error:
        raise HarnessError("The device ran out of memory. Run fewer jobs on it, or lower the batch size.") from error
    except Exception as error:
        if run.method.file is None:
            raise
        raise HarnessError(describe_failure(error, run.method.file)) from error


class _Stage:
    def __init__(self, job: Job, ledger: Ledger, dataset: Dataset, device: torch.device, last: int) -> None:
        import_module("torch._dynamo")  # The first optimiser would, and its seconds would count as training.
        run, record = job.run, ledger.record
        self._run, self._ledger, self._device = run, ledger, device
        digits = run.protocol.family == "digits"
        self._train_feed = Feed(dataset, dataset.train.to(device), device, digits)
        self._test_feed = Feed(dataset, dataset.test.to(device), device, digits)
        self._train = in_arrival_order(dataset.train.labels, record.class_order)
        self._test = in_arrival_order(dataset.test.labels, record.class_order)
        self._ancestors = [StoredStage(stage, Store(job.results), device) for stage in run.lineage()][:-1]
        # A gate must not start from its supernet's first weights, nor see the same batches.
        self._place = (run.seed, "child" if run.parent else "root")
        seed_globals(self._place)
        self._method = new_method(run, tuple(record.tasks))
        self._memory = self._train[:0]
        if run.readout:
            for _ in record.steps:
                add_task(self._method)
        elif record.steps:
            self._memory = self._train[load_step(ledger.folder, self._method, len(record.steps), device)]
        work = work_by_step(run, self._method, len(self._train) // sum(record.tasks))
        self.display = ProgressDisplay(str(run.key), work[:last])

    def train(self) -> StepResult:
        method, ledger, number = self._method, self._ledger, len(self._ledger.record.steps) + 1
        parent = self._ancestors[-1] if self._ancestors else None
        checkpoint = ledger.checkpoint(number)
        if parent:
            self._memory = self._train[parent.advance(number)]
        previous = snapshot(method) if number > 1 and not parent else None
        seed_globals(place := (*self._place, number))
        add_task(method)
        place_on(method, self._device).eval()
        quota = exemplar_quota(self._run, method.classes)
        context = StepContext(method, self._train_feed, place, quota, checkpoint, self._log_epoch)
        new = self._train.of_classes(method.old_classes, method.classes)
        step = Step(context, new, self._memory, previous, parent.method if parent else None)
        with only_values_change(method):
            method.learn(step)
        freeze_branches(method.eval())
        self._memory = self._train[:0] if parent else step.remember()
        outputs = self._test_feed.apply(lambda images: method.outputs(images, step.parent), self._seen_test())
        result = self._result(outputs, parent, checkpoint.seconds)

        ledger.record = replace(ledger.record, steps=[*ledger.record.steps, result])
        if ledger.writes:
            write_tensors(ledger.folder.outputs_file(number), outputs)
            if parent and (details := describe(method, parent.method, outputs, self._test_feed, self._seen_test())):
                ledger.folder.add_details(details)
            save_step(ledger.folder, method, self._memory.ids, self._train_feed.dataset, ledger.record)
        ledger.commit()
        return result

    def rescore(self) -> StepResult:
        """A step of a stage that differs from its parent only in how the stored outputs are read."""
        *below, trained = self._ancestors
        add_task(self._method)
        number = len(self._method.tasks)
        scores = self._scores(trained.outputs(number), below[-1].outputs(number) if below else {})
        result = replace(trained.result(number), parent_outputs=trained.result(number).outputs, **scores)
        self._ledger.record = replace(self._ledger.record, steps=[*self._ledger.record.steps, result])
        self._ledger.commit()
        return result

    def _seen_test(self) -> ImageSet:
        return self._test.of_classes(0, self._method.classes)

    def _scores(self, outputs: Outputs, parent_outputs: Outputs) -> dict[str, Any]:
        labels = torch.from_numpy(self._seen_test().labels).to(self._device)
        return score(self._method, outputs, parent_outputs, labels)

    def _result(self, outputs: Outputs, parent: StoredStage | None, seconds: float) -> StepResult:
        number, params_m = len(self._method.tasks), self._method.parameter_count() / 1e6
        below = parent and parent.result(number)
        return StepResult(
            step=number,
            classes=self._method.classes,
            params_m=round(params_m + (below.params_m if below else 0), 6),
            own_params_m=params_m,
            memory=below.memory if below else len(self._memory),
            seconds=round(seconds + (below.seconds if below else 0), 3),
            own_seconds=round(seconds, 3),
            outputs=checksum_of(outputs),
            parent_outputs=below.outputs if below else None,
            **self._scores(outputs, parent.outputs(number) if parent else {}),
        )

    def _log_epoch(self, row: dict[str, Any], epochs: int) -> None:
        self._ledger.log_epoch(row, self.display.epoch(row["step"], row["phase"], row["epoch"], epochs))
