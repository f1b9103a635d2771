"""Each notebook's time and peak memory, against Binder's 2 GB: `python benchmarks/lessons.py [notebook ...]`.

Each runs in a fresh kernel with one thread, as on Binder. The memory of an idle JupyterLab server is added,
because it counts against the same limit.
"""

import os
import sys
import time
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests" / "browser"))
from lab import server  # noqa: E402

LIMIT_MB = 2000
#: The kernel's own high-water mark misses no short peak. Linux gives it in KiB.
USAGE = (
    "import resource, time; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time())"
)


def server_megabytes():
    with server():
        return sum(child.memory_info().rss for child in psutil.Process().children()) / 1e6


def measure(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(USAGE))
    start = time.perf_counter()
    NotebookClient(notebook, kernel_name="python3", timeout=600).execute()
    peak, cpu = notebook.cells[-1].outputs[0].text.split()
    return time.perf_counter() - start, float(cpu), int(peak) * 1024 / 1e6


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    beside, totals = server_megabytes(), []
    print(f"| Notebook | Seconds | CPU seconds | Kernel's peak, MB | With the server's {beside:.0f} MB |")
    print("|---|---|---|---|---|")
    for path in map(Path, sys.argv[1:] or sorted((ROOT / "notebooks").glob("*.ipynb"))):
        seconds, cpu, peak = measure(path)
        totals.append(peak + beside)
        print(f"| {path.stem} | {seconds:.0f} | {cpu:.0f} | {peak:.0f} | {totals[-1]:.0f} |", flush=True)
    print(f"The largest takes {max(totals) / LIMIT_MB:.0%} of {LIMIT_MB} MB.")
    sys.exit(max(totals) > LIMIT_MB)
