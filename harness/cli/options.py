"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from harness.spec.recipe import SCALES

SCALE = click.Choice(SCALES[::-1])


class Folder(click.Path):
    """A folder's absolute path. `~` is expanded, which shells do not do in `--data=~/x` or in a quoted variable."""

    def __init__(self) -> None:
        super().__init__(file_okay=False, path_type=Path)

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return Path(str(super().convert(Path(str(value)).expanduser(), param, ctx))).absolute()


results_option = click.option(
    "--results", type=Folder(), envvar="HARNESS_RESULTS", default="results", help="The store.  [default: ./results]"
)
stores_option = click.option(
    "--results",
    type=Folder(),
    envvar="HARNESS_RESULTS",
    multiple=True,
    default=["results"],
    help="The store; repeat it to read several together.  [default: ./results]",
)
data_option = click.option(
    "--data",
    type=Folder(),
    envvar="HARNESS_DATA",
    help="The folder that holds cifar100/ and imagenet/.  [default: your cache folder]",
)
protocols_option = click.option(
    "--protocol", "protocols", multiple=True, metavar="ID|FILE", help="An id, a glob or a TOML file; repeatable."
)
methods_option = click.option(
    "--method", "methods", multiple=True, metavar="NAME|FILE.py", help="A built-in method or your own file; repeatable."
)
settings_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="A recipe value; repeatable; a comma list sweeps."
)
device_option = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")


def one_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that pick one stored run."""
    for option in (
        results_option,
        settings_option,
        click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True),
        click.option("--scale", type=SCALE, help="[default: the highest stored]"),
        click.option("--method", metavar="NAME|FILE.py", help="[default: mctd, or the only one stored]"),
        click.option("--protocol", metavar="ID|FILE", help="[default: the only one stored]"),
    ):
        command = option(command)
    return command
