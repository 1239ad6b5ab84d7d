"""Rewrites figures/reference/ and the manual's tables from the committed records: `make reference`.

A page marks a table with `<!-- harness COMMAND -->` and `<!-- end -->`, and the place for all their notes with
`<!-- notes -->` and `<!-- end -->`.
"""

import io
import re
import shlex
from contextlib import chdir, redirect_stdout
from pathlib import Path

from harness.cli import main

ROOT = Path(__file__).parent.parent
FIGURES = ROOT / "figures" / "reference"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNS = ["--results=results/reference", "--protocol=cifar100_b0s5", "--scale=small"]
_BLOCK = re.compile(r"(<!-- (?:harness (?P<command>.+)|notes) -->\n)(?s:.*?)(<!-- end -->)")


def harness(*words: str) -> str:
    with chdir(ROOT), redirect_stdout(io.StringIO()) as output:
        main([*words, *RUNS], standalone_mode=False)
    return output.getvalue()


def draw_figures(folder: Path) -> None:
    harness("plot", "all", f"--out={folder}")
    for pdf in folder.glob("*.pdf"):
        pdf.unlink()


def with_current_tables(page: str) -> str:
    notes: dict[str, None] = {}

    def fill(block: re.Match[str]) -> str:
        parts = ["\n".join(notes)]
        if block["command"]:
            output = harness(*shlex.split(block["command"]), "--format=markdown", "--no-commands")
            _title, *parts, remarks = output.strip().split("\n\n")
            notes.update(dict.fromkeys(remarks.splitlines()))
        return "\n".join([block[1], "\n\n".join(parts), "", block[3]])

    return _BLOCK.sub(fill, page)


if __name__ == "__main__":
    draw_figures(FIGURES)
    for path in PAGES:
        path.write_text(with_current_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
