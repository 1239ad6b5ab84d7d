"""Times `harness table 1` on stores of 500 and 5,000 invented runs: python benchmarks/reports.py"""

import subprocess
import sys
import tempfile
import time
from itertools import count, islice, product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from planting import plant

from harness.report.claims import B0, B50
from harness.spec.methods import METHODS
from harness.spec.protocol import load_protocol


def fill(root: Path, runs: int) -> None:
    cells = ((seed, *cell) for seed in count() for cell in product(B0 + B50, METHODS))
    for seed, protocol, method in islice(cells, runs):
        rules = ["true_task", "random_branch"]
        if method in ("mctd", "der+gate"):
            steps = len(load_protocol(protocol).tasks(100))
            rules += [f"zeta={zeta}" for zeta in range(1, 13)] + [f"top={top + 1}" for top in range(steps)]
        plant(root, method, 60.0 + seed / 7, seed, protocol=protocol, rules=dict.fromkeys(rules, 0.01))


def seconds(*arguments: str) -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    print(f"import torch: {seconds('-c', 'import torch'):.2f} s")
    print(f"harness --help: {seconds('-m', 'harness', '--help'):.2f} s")
    for runs in (0, 500, 5000):
        with tempfile.TemporaryDirectory() as root:
            fill(Path(root), runs)
            print(
                f"table 1, {runs} runs: {seconds('-m', 'harness', 'table', '1', '--results', root):.2f} s", flush=True
            )


if __name__ == "__main__":
    main()
