"""Rewrites figures/reference/ from the committed records: `make reference`."""

from contextlib import chdir, redirect_stdout
from pathlib import Path

from harness.cli import main

ROOT = Path(__file__).parent.parent
RUNS = ["--results=results/reference", "--protocol=cifar100_b0s5", "--scale=small"]
COMPARE = ["compare", "--metric=avg", "--metric=last"]
TABLES = {
    "methods": [*COMPARE, "supernet", "mctd", "der", "--against=supernet"],
    **{
        f"stored-views-{method}": [*COMPARE, method, f"{method}:frozen.views=4", f"--against={method}"]
        for method in ("supernet", "mctd")
    },
    "claims": ["verify"],
}
FIGURES = ["task-id", "steps", "temperature", "confusion"]


def regenerate(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(ROOT):
        for name, command in TABLES.items():
            with (folder / f"{name}.md").open("w", encoding="utf-8") as file, redirect_stdout(file):
                main([*command, *RUNS, "--format=markdown"], standalone_mode=False)
        for name in FIGURES:
            main(["plot", name, *RUNS, f"--out={folder}"], standalone_mode=False)
            (folder / f"{name}.pdf").unlink()


if __name__ == "__main__":
    regenerate(ROOT / "figures" / "reference")
