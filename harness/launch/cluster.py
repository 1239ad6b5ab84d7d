"""What each SLURM job asks for: the command line, over the user's config file, over the dataset's defaults."""

import os
import re
import shutil
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import ceil
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, unknown
from harness.spec.run import Run

# For each rank: CPUs, and gigabytes of memory. Large images are decoded on the CPUs.
_NEEDS = {"digits": (1, 4), "cifar": (4, 16), "imagenet100_b0": (12, 32), "imagenet100_b50": (12, 32)}
_LARGEST_NEEDS = (12, 64)
_LEAST = {"gpus": 0, "cpus": 1, "max_parallel": 1}
_OWN_OPTION = {"time": "--time", "mem": "--mem", "cpus-per-task": "--cpus"}
_RESERVED = {"array", "chdir", "dependency", "error", "job-name", "kill-on-invalid-dep", "no-requeue", "nodes"}
_RESERVED |= {"ntasks", "ntasks-per-node", "open-mode", "output", "parsable", "quiet", "signal", "test-only", "wait"}
_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}


def config_file() -> Path:
    if chosen := os.environ.get("HARNESS_CONFIG"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_config_path("mctd-harness", appauthor=False) / "slurm.toml"


def check_slurm(results: Path) -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise HarnessError("This machine has no sbatch and srun. Use the cluster's login node, or --executor local.")
    # They have a meaning in SLURM's file patterns, in sbatch's script or in PYTHONPATH.
    if found := re.search(r'[%\\:"\n]', str(results)):
        raise HarnessError(f"SLURM jobs cannot use {results}, which has {found[0]!r} in it. Choose other --results.")


@dataclass(frozen=True)
class Cluster:
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus: int = 1
    cpus: int | None = None
    """For each rank."""
    mem: str | None = None
    """For the whole job."""
    time: int = 240
    """Minutes."""
    max_parallel: int | None = None
    setup: tuple[str, ...] = ()
    sbatch: tuple[tuple[str, str | bool], ...] = ()
    on_cpu: bool = False
    """Whether `gpus` counts processes that train on CPUs."""

    @classmethod
    def of(cls, given: Mapping[str, Any], device: str) -> "Cluster":
        """`given` has the command line's values; None and () stand for an option that was left out."""
        if device not in ("auto", "cpu", "cuda"):
            raise HarnessError(f"On SLURM, which chooses the GPUs, --device is auto, cpu or cuda, not {device!r}.")
        stored = _read_config(config_file())
        if device == "cpu":
            stored.pop("gpus", None)
        typed = {key: _checked(key, value, f"--{key.replace('_', '-')}") for key, value in given.items() if _set(value)}
        both = {key: stored.get(key, ()) + typed.get(key, ()) for key in ("setup", "sbatch")}
        cluster = cls(**stored | typed | both)
        if cluster.gpus == 0 and device == "cuda":
            raise HarnessError("--gpus 0 contradicts --device cuda. Drop one.")
        if "mem" in typed:
            cluster = replace(cluster, sbatch=tuple(pair for pair in cluster.sbatch if not _is_memory(pair[0])))
        return replace(cluster, on_cpu=device == "cpu" or cluster.gpus == 0)

    def ranks(self, run: Run) -> int:
        return 1 if run.readout else max(1, self.gpus)

    def cpus_per_rank(self, run: Run) -> int:
        return self.cpus or _NEEDS.get(run.protocol.family, _LARGEST_NEEDS)[0]

    def options(self, run: Run) -> dict[str, Any]:
        """sbatch's options for `run`, by their long names."""
        ranks, extra = self.ranks(run), dict(self.sbatch)
        names_gpus = _GPU_OPTIONS & extra.keys() or "gpu" in str(extra.get("gres"))
        memory = self.mem or f"{_NEEDS.get(run.protocol.family, _LARGEST_NEEDS)[1] * ranks}G"
        options = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "gpus-per-node": None if self.on_cpu or names_gpus else ranks,
            "cpus-per-task": self.cpus_per_rank(run),
            "mem": None if any(map(_is_memory, extra)) else memory,
        }
        return {name: value for name, value in options.items() if value is not None} | extra


def _set(value: object) -> bool:
    return value is not None and value != ()


def _is_memory(option: str) -> bool:
    return option in ("mem-per-cpu", "mem-per-gpu")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise HarnessError(f"{path} is not valid TOML: {error}.") from error
    known = [entry.name for entry in fields(Cluster) if entry.name != "on_cpu"]
    values = {}
    for name, value in table.items():
        if (key := name.replace("-", "_")) not in known:
            raise HarnessError(f"{path}: {unknown('key', name, known)}")
        values[key] = _checked(key, value, f"{path}: {name}")
    return values


def _checked(key: str, value: Any, source: str) -> Any:
    if key in _LEAST:
        if type(value) is not int or value < _LEAST[key]:
            raise HarnessError(f"{source} must be a whole number of at least {_LEAST[key]}, not {value!r}.")
        return value
    if key in ("setup", "sbatch"):
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str) for item in items):
            raise HarnessError(f"{source} must be a text in quotes, or a list of them.")
        return tuple(items) if key == "setup" else tuple(_sbatch_option(item, source) for item in items)
    if type(value) not in (str, int) or not (text := str(value).strip()) or not text.isprintable():
        raise HarnessError(f"{source} must be one line of text, in a file with quotes round it; got {value}.")
    return _minutes(text, source) if key == "time" else _memory(text, source) if key == "mem" else text


def _sbatch_option(text: str, source: str) -> tuple[str, str | bool]:
    if not text.isprintable() or not (found := re.fullmatch(r"(?:--)?([a-z][\w-]+)(?:[= ] *(.+))?", text.strip())):
        raise HarnessError(f"{source} takes one of sbatch's long options, as in gres=gpu:a100:1; got {text!r}.")
    name = found[1].replace("_", "-")
    if name in _OWN_OPTION:
        raise HarnessError(f"{source} cannot set {name}. Use {_OWN_OPTION[name]}.")
    if name in _RESERVED:
        raise HarnessError(f"{source} cannot set {name}, which the harness needs for itself.")
    return name, found[2] or True


def _minutes(text: str, source: str) -> int:
    seconds = 0.0
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) *(m|min|h|d)", text.lower()):
        seconds = float(found[1]) * {"m": 60, "h": 3600, "d": 86_400}[found[2][0]]
    elif found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text):
        # As sbatch reads it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S.
        parts = [int(part) for part in found[2].split(":")]
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        seconds = int(found[1] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if not seconds:
        raise HarnessError(f"{source} must be a time such as 90 (minutes), 4h, 4:00:00 or 1-12:00:00, not {text!r}.")
    return ceil(seconds / 60)


def _memory(text: str, source: str) -> str:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([MGT])I?B?)?", text.upper())
    # SLURM reads a bare number as megabytes, and nobody means 32 of those.
    if not found or (not found[2] and 0 < float(found[1]) < 512):
        raise HarnessError(f"{source} must be an amount with its unit, such as 16G or 4000M, not {text!r}.")
    amount, unit = found[1], found[2] or "M"
    return f"{amount}{unit}" if amount.isdecimal() else f"{ceil(float(amount) * 1024 ** 'MGT'.index(unit))}M"
