"""`harness list` and `harness show`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from harness.cli import options


def _table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers, tablefmt="simple" if headers else "plain", disable_numparse=True)


@click.command("list")
def list_all() -> None:
    """List the protocols with their class orders, the methods, and the tables and figures."""
    from harness.report.studies import catalogue
    from harness.spec.methods import METHODS
    from harness.spec.orders import class_order, published_orders
    from harness.spec.protocol import DATASETS, builtin_ids, find_protocols

    rows = []
    for protocol in find_protocols(builtin_ids()):
        classes = DATASETS[str(protocol.dataset)].classes
        tasks = protocol.tasks(classes)
        memory = f"{protocol.memory} in all" if protocol.memory else f"{protocol.memory_per_class} per class"
        for seed in range(protocol.default_seeds):
            start = ",".join(map(str, class_order("published", protocol.dataset, [""] * classes, seed)[:5]))
            source = "published" if published_orders(protocol.dataset) else "seeded"
            split = f"{tasks[0]} + {len(tasks) - 1} x {tasks[1]}"
            rows.append([protocol.name, len(tasks), split, memory, seed, f"{start},... ({source})"])
    click.echo(_table(rows, ["protocol", "steps", "classes", "memory", "seed", "class order"]) + "\n")
    click.echo(_table([(name, f"{m.label}: {m.summary}") for name, m in METHODS.items()], ["method", ""]) + "\n")
    click.echo(_table(catalogue().items(), ["--for", ""]))


@click.command()
@options.one_run_options
def show(
    protocol: str | None, method: str | None, scale: str | None, seed: int, settings: tuple[str, ...], results: Path
) -> None:
    """Print one run's resolved recipe, provenance and per-step accuracies."""
    from harness.spec.values import one_setting
    from harness.spec.values import show as show_value
    from harness.store import Store
    from harness.store.lookup import find_run

    folder, record = find_run(Store(results), protocol, method, scale, seed, one_setting(settings))
    about = {
        "run": record.key,
        "state": folder.state(record),
        "folder": folder.path,
        "identity": record.identity,
        "data": record.data,
        "protocol": ", ".join(f"{key} = {value}" for key, value in record.protocol_fields.items()),
        "first classes": ", ".join(record.class_names[:5]),
        "built on": record.parent,
        "notes": " ".join(record.notes),
    }
    click.echo(_table((name, value) for name, value in about.items() if value))
    recipe = [
        (key, show_value(value), "set" if key in record.overrides else "")
        for key, value in sorted(record.recipe.items())
    ]
    click.echo("\nRecipe\n" + _table(recipe))
    for entry in record.provenance:
        facts = vars(entry) | {"packages": ", ".join(f"{name} {version}" for name, version in entry.packages.items())}
        click.echo(f"\nTrained from step {facts.pop('from_step')}\n" + _table(facts.items()))
    split = "validation" if record.recipe["validate"] else "test"
    steps = [
        (s.step, s.classes, f"{s.top1:.2f}", f"{s.top5:.2f}", f"{s.params_m:.2f}", s.memory, f"{s.seconds:.1f}")
        for s in record.steps
    ]
    click.echo(
        "\n" + _table(steps, ["step", "classes", f"{split} top-1", f"{split} top-5", "#P (M)", "memory", "seconds"])
    )
    if record.finished:
        click.echo(f"\nAvg top-1 {record.average():.2f}, Last top-1 {record.steps[-1].top1:.2f}")


COMMANDS: list[click.Command] = [list_all, show]
