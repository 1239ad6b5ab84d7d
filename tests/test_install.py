"""The package works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.spec.digest import code_digest
from harness.spec.methods import MethodRef
from harness.store import Store

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(tmp_path, source):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for name in ("harness", "baselines", "protocols"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    commit = None
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout], check=True)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *arguments], check=True)
        commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
        requirement = f"git+{checkout.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement], check=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "harness"}

    def harness(*arguments):
        command = [sys.executable, "-m", "harness", *arguments, "--results", "results"]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)

    harness("run", "--protocol", "digits_b0s5", "--method", "der+gate", "--scale", "smoke", "--seeds", "1")
    assert "78.15" in harness("table", "1")
    (_, der), (_, gate) = sorted(Store(tmp_path / "results").read()[0], key=lambda entry: entry[1].method)
    assert (der.finished, gate.finished) == (True, True)
    assert (gate.provenance[0].commit, gate.digests) == (commit, {code_digest(MethodRef("der+gate"))})
