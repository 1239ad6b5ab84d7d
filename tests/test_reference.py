import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent


def texts(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir() if path.suffix in (".md", ".csv")}


def test_the_committed_tables_and_figures_are_those_of_the_committed_records(tmp_path):
    runpy.run_path(str(ROOT / "figures" / "regenerate.py"))["regenerate"](tmp_path)
    assert texts(tmp_path) == texts(ROOT / "figures" / "reference"), "run `make reference`"
