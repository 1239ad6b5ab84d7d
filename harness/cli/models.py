"""`harness predict` and `harness clean`."""

from pathlib import Path

import click

from harness.cli import options
from harness.cli.selecting import StoredRuns, selecting
from harness.units import with_prefix

_BATCH = 128
_COLUMNS = ("image", "rank", "class", "probability", "chosen_task")


@click.command()
@click.argument("images", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.one_run_options
@options.device_option
@click.option("--top", type=click.IntRange(min=1), default=3, show_default=True, help="Classes to print per image.")
def predict(
    images: tuple[Path, ...],
    protocol: str | None,
    method: str | None,
    scale: str | None,
    seed: int,
    settings: tuple[str, ...],
    results: Path,
    device: str,
    top: int,
) -> None:
    """Classify image files with a stored run, as CSV. A gated method also names the task that it chose."""
    import torch

    from harness.data.sources import read_image
    from harness.predict import load_model
    from harness.report.document import to_csv

    model = load_model(
        results, protocol=protocol, method=method, scale=scale, seed=seed, settings=settings, device=device
    )
    click.echo(f"{model.record.key}, after step {len(model.record.steps)} of {len(model.record.tasks)}", err=True)
    rows: list[tuple[str | float, ...]] = []
    for start in range(0, len(images), _BATCH):
        paths = images[start : start + _BATCH]
        pixels = torch.stack([read_image(path, model.image_size) for path in paths])
        scores, task_scores = model.scores_and_tasks(pixels.to(model.mean.device))
        tasks = [""] * len(paths) if task_scores is None else (task_scores.argmax(dim=1) + 1).tolist()
        for path, row, task in zip(paths, scores.cpu(), tasks, strict=True):
            best = [label for label in row.argsort(descending=True, stable=True)[:top] if row[label].isfinite()]
            shares = row.softmax(dim=0)
            rows += [(str(path), rank, model.classes[k], f"{shares[k]:.4f}", task) for rank, k in enumerate(best, 1)]
    click.echo(to_csv((dict(zip(_COLUMNS, row, strict=True)) for row in rows), _COLUMNS), nl=False)


@click.command()
@selecting
@click.option("--yes", is_flag=True, help="Do not ask.")
def clean(selection: StoredRuns, yes: bool) -> None:
    """Delete the weights of finished runs. Every record stays, and so does all that an unfinished run needs."""
    needed = {record.parent for _, record in selection.store.read()[0] if not record.finished}
    doomed = {
        record.key: files
        for folder, record in selection.runs
        if record.finished and record.key not in needed and (files := folder.weights_files())
    }
    if not doomed:
        click.echo("There are no weights to delete.")
        return
    sizes = {key: sum(file.stat().st_size for file in files) for key, files in doomed.items()}
    for key, size in sizes.items():
        click.echo(f"{with_prefix(size, 'B'):>9}  {key}")
    total = with_prefix(sum(sizes.values()), "B")
    if not yes:
        click.confirm(f"Delete these {total} of weights? Predicting, or a new gate, would need retraining.", abort=True)
    for files in doomed.values():
        for file in files:
            file.unlink()
    click.echo(f"Freed {total}.")


COMMANDS: list[click.Command] = [predict, clean]
