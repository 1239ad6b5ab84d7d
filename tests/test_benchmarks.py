import json
import subprocess
import sys
from pathlib import Path

import torch

COMMAND = [sys.executable, Path(__file__).parent.parent / "benchmarks" / "run.py", "--quick", "--device", "cpu"]


def test_the_benchmark_prints_its_rows_and_merges_them_into_the_stored_ones(tmp_path):
    out = tmp_path / "rows.json"
    kept = {"section": "features", "name": "import torch", "value": -1}
    out.write_text(json.dumps([kept, {"section": "methods", "name": "finetune on digits_b0s5", "value": -1}]))

    sections = ["--only", "throughput", "--only", "methods", "--only", "peer"]
    result = subprocess.run([*COMMAND, *sections, "--out", out], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    first, *measured = json.loads(out.read_text())
    assert first == kept
    assert {row["section"] for row in measured} == {"throughput", "methods", "peer"}
    for row in measured:
        assert row["value"] > 0
        assert row["name"] in result.stdout
        assert row["quick"]
        assert row["hardware"] in result.stdout
        assert torch.__version__.startswith(row["versions"]["torch"])
    assert all("not PyCIL" in row["name"] for row in measured if row["section"] == "peer")
