"""Measures the harness, prints a table, and stores it with the hardware and versions.

  throughput  training speed of the supernet and the gate, against the matrix-multiply peak
  peer        the same beside PyCIL's DER, the authors' code, or a conventional training loop
  methods     a whole run of each method on the digits
  features    start-up, planning, reports, predicting, loading data, and a step's overheads

Run it on an otherwise idle machine. New rows replace stored ones of the same name, so sections can be run apart.
The streamed ImageNet input has its own benchmark, imagenet_input.py, and reports.py times far larger stores.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import features
import peer
import torch
import training
from bench import ROOT, Bench
from tabulate import tabulate

from harness.errors import HarnessError
from harness.provenance import hardware_name, provenance
from harness.spec.methods import MethodRef
from harness.train.devices import find_device, find_precision

SECTIONS = {
    "throughput": training.throughput,
    "peer": peer.side_by_side,
    "methods": features.methods,
    "features": features.features,
}


def checkout_with(file):
    def checkout(text):
        if not ((folder := Path(text).expanduser().resolve()) / file).is_file():
            raise argparse.ArgumentTypeError(f"{text} has no {file}; give the top folder of the checkout")
        return folder

    return checkout


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=SECTIONS, metavar="SECTION", help="repeatable")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the benchmark itself")
    parser.add_argument("--pycil", type=checkout_with("models/der.py"), metavar="PATH", help="a checkout of PyCIL")
    parser.add_argument(
        "--authors", type=checkout_with("src/factory.py"), metavar="PATH", help="a checkout of the authors' code"
    )
    parser.add_argument(
        "--out", type=Path, help="default: benchmarks/results/HARDWARE.json; with --quick, build/quick-benchmark.json"
    )
    options = parser.parse_args()
    try:
        options.device = find_device(options.device)
    except HarnessError as error:
        parser.error(str(error))
    if options.authors and options.device.type != "cuda":
        parser.error("The authors' code runs only on CUDA. Drop --authors, or use a GPU.")
    name = re.sub(r"\W+", "-", hardware_name(options.device)).strip("-").lower()
    default = "build/quick-benchmark.json" if options.quick else f"benchmarks/results/{name}.json"
    options.out = options.out or ROOT / default
    return options


def conditions(device, quick):
    """Kept with each row, since the rows of one file may come from different days."""
    found = provenance(MethodRef("mctd"), 1, device, find_precision("auto", device))
    return {
        "quick": quick,
        "hardware": found.hardware,
        "threads": found.threads,
        "precision": found.precision,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": found.packages | {"cuda": torch.version.cuda if device.type == "cuda" else None},
        "commit": found.commit,
        "date": datetime.now(UTC).date().isoformat(),
    }


def store(path, row):
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
    rows = {(one["section"], one["name"]): one for one in [*stored, row]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n", encoding="utf-8")


def main():
    options = parse_options()
    shared, table, failed = conditions(options.device, options.quick), [], False
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HARNESS_CACHE"] = f"{scratch}/cache"
        bench = Bench(options.device, options.quick, Path(scratch), options.pycil, options.authors)
        for section in dict.fromkeys(options.only or SECTIONS):
            try:
                for row in SECTIONS[section](bench):
                    row = row._replace(value=float(f"{row.value:.4g}"))
                    print(f"{row.name}: {row.value:g} {row.unit}", file=sys.stderr, flush=True)
                    store(options.out, {"section": section, **row._asdict(), **shared})
                    table.append([section, *row])
            except subprocess.CalledProcessError as error:
                failed = True
                print(f"{error.stderr[-4000:]}\nSection {section} stopped there: {error}", file=sys.stderr)
    versions = ", ".join(f"{name} {version}" for name, version in shared["versions"].items() if version)
    print(f"\n{shared['hardware']}, {shared['threads']} threads, {shared['precision']}; {versions}")
    if options.quick:
        print("--quick: these sizes are too small for the figures to mean anything.")
    if table:
        print(tabulate(table, ["section", "what", "value", "unit", "note"], maxcolwidths=[None] * 4 + [60]))
        print(f"Stored in {options.out}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
