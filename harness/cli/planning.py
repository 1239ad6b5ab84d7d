"""What `harness run` works out and says before anything trains."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click
from tabulate import tabulate

from harness.plan import Plan, collateral, fresh_record, make_plan, open_data
from harness.spec.protocol import DATASETS, DatasetFacts
from harness.spec.run import Run
from harness.store import Record, Store
from harness.units import duration, with_prefix

if TYPE_CHECKING:
    from harness.cost import Cost
    from harness.data.dataset import Dataset


@dataclass
class Planner:
    """Runs, with the store and the data that they are to use."""

    runs: list[Run]
    store: Store
    data: Path | None
    steps: int | None
    reuse: bool
    _datasets: dict[object, "Dataset"] = field(default_factory=dict)

    def record(self, run: Run) -> Record:
        return fresh_record(run, self._dataset(run))

    def plan(self) -> Plan:
        """Downloads and checks the data."""
        plan = make_plan(self.runs, self.store, self.record, steps=self.steps, reuse=self.reuse)
        self._datasets = {key: _without_images(dataset) for key, dataset in self._datasets.items()}
        return plan

    def quick_plan(self) -> Plan:
        """Leaves CIFAR-100 and ImageNet unopened, and so cannot tell whether they have changed."""

        def wanted(run: Run) -> Record | None:
            return self.record(run) if isinstance(run.protocol.dataset, Path) else None

        return make_plan(self.runs, self.store, wanted, steps=self.steps, reuse=self.reuse)

    def steps_left(self, run: Run, plan: Plan) -> range:
        total = len(run.protocol.tasks(self._facts(run).classes))
        stored = plan.stored.get(run.key)
        return range(len(stored.steps) + 1 if stored else 1, min(total, self.steps or total) + 1)

    def costs(self, plan: Plan) -> list["Cost"]:
        """Of each job. Seeds cost the same, so each is worked out once."""
        from harness.cost import estimate

        kinds = [(run.key._replace(seed=0), self.steps_left(run, plan)) for run in plan.todo]
        examples = dict(zip(kinds, plan.todo, strict=True))
        costs = {kind: estimate(run, self._facts(run), kind[1]) for kind, run in examples.items()}
        return [costs[kind] for kind in kinds]

    def _facts(self, run: Run) -> DatasetFacts:
        if isinstance(run.protocol.dataset, str):
            return DATASETS[run.protocol.dataset]
        dataset = self._dataset(run)
        return DatasetFacts(
            len(dataset.classes), dataset.image_size, len(dataset.train.labels), len(dataset.test.labels)
        )

    def _dataset(self, run: Run) -> "Dataset":
        key = (run.protocol.dataset, run.protocol.image_size, run.recipe["validate"])
        if key not in self._datasets:
            from harness.data.images import prepare

            self._datasets[key] = dataset = open_data(run, self.data)
            prepare(dataset, smoke=False, validate=run.recipe["validate"])
            for note in dataset.notes:
                click.echo(f"Note: {note}", err=True)
        return self._datasets[key]


def _without_images(dataset: "Dataset") -> "Dataset":
    """Each job opens the data itself, so the plan need not hold a second copy."""
    none = dataset.train.labels[:0]
    return replace(dataset, train=dataset.train.subset(none), test=dataset.test.subset(none))


def describe_plan(planner: Planner) -> None:
    plan = planner.quick_plan()
    costs = dict(zip((run.key for run in plan.todo), planner.costs(plan), strict=True))
    jobs = []
    for run in planner.runs:
        left = planner.steps_left(run, plan)
        state = f"train steps {left[0]}-{left[-1]}" if run.key in costs else "done"
        jobs.append([*run.key, f"needs --force: {plan.conflicts[run.key]}" if run.key in plan.conflicts else state])
    click.echo(tabulate(jobs, ["protocol", "scale", "method", "overrides", "seed", "job"], disable_numparse=True))
    for line in collateral(plan):
        click.echo(line)
    totals = []
    for method in [*dict.fromkeys(key.method for key in costs), "total"]:
        own = [cost for key, cost in costs.items() if method in (key.method, "total")]
        flops, disk = sum(cost.flops for cost in own), sum(cost.disk_bytes for cost in own)
        totals.append([method, len(own), with_prefix(flops, "FLOP"), with_prefix(disk, "B")])
    click.echo("\n" + tabulate(totals, ["method", "jobs to run", "compute (estimate)", "disk (estimate)"]))


def warn_of_slow_cpu(planner: Planner, device: str) -> None:
    """Comes before the data is opened, which may take a download."""
    from harness.cost import cpu_flops_per_second
    from harness.train.devices import find_device

    heavy = [run for run in planner.runs if run.scale == "paper" and run.protocol.family != "digits"]
    if (
        find_device(device).type == "cpu"
        and heavy
        and (flops := sum(cost.flops for cost in planner.costs(planner.quick_plan())))
    ):
        seconds = flops / cpu_flops_per_second(heavy[0].recipe["precision"])
        click.echo(
            f"At paper scale this is {with_prefix(flops, 'FLOP')}: about {duration(seconds)} on this CPU. "
            "Use a GPU, or --scale small, which is sized for a CPU.",
            err=True,
        )
