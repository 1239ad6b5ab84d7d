"""What is recorded about the code and the machine that train a stage."""

import json
import platform
import subprocess
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch

from harness.spec.digest import code_digest
from harness.spec.methods import MethodRef
from harness.store import Provenance
from harness.train.ranks import rank_count

_PACKAGES = ("mctd-harness", "torch", "torchvision", "numpy", "scipy", "pillow")
_CHECKOUT = Path(__file__).parent.parent
COMMIT_FILE = "commit.txt"
"""In a copy of the package that was made for SLURM, the commit that it was made from."""


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()} CPU"


def provenance(method: MethodRef, from_step: int, device: torch.device, precision: str) -> Provenance:
    return Provenance(
        from_step=from_step,
        code=code_digest(method),
        commit=git_commit(),
        packages=_versions(),
        hardware=hardware_name(device),
        precision=precision,
        threads=torch.get_num_threads(),
        ranks=rank_count(),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


@cache
def _versions() -> dict[str, str]:
    installed = {name: found.version for name in _PACKAGES for found in distributions(name=name)}
    return {"python": platform.python_version(), **installed}


@cache
def git_commit() -> str | None:
    """The harness's own commit: of its checkout, or of the git URL that it was installed from."""
    if (noted := Path(__file__).with_name(COMMIT_FILE)).exists():
        return noted.read_text(encoding="utf-8") or None
    if (_CHECKOUT / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            return subprocess.run(command, cwd=_CHECKOUT, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            return None
    for found in distributions(name="mctd-harness"):
        return json.loads(found.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")  # type: ignore[no-any-return]
    return None
