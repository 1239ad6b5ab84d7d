"""The `harness` command. Each subcommand's module parses, calls and prints, and imports heavy libraries late."""

import os
from typing import Any

import click

from harness.errors import HarnessError


class _Harness(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has seen enough.
        except (HarnessError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Harness, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="mctd-harness")
def main() -> None:
    """Reproduce "Multi-Centroid Task Descriptor for Dynamic Class Incremental Inference" (CVPR 2023)."""
    if "OMP_WAIT_POLICY" not in os.environ:
        # Read when torch loads. At OpenMP's 300,000, threads on a shared CPU spin while their partner has no core.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _add_commands() -> None:
    from harness.cli import browse, jobs, models, reports, run

    for module in (run, jobs, reports, browse, models):
        for command in module.COMMANDS:
            main.add_command(command)


_add_commands()
