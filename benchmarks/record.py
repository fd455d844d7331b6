"""How the benchmarks measure, and where they put their tables."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import pandas as pd

from workbench.core.display import write_csv
from workbench.core.files import bundled


def save(table: pd.DataFrame, name: str) -> None:
    print(table.drop(columns="protocol", errors="ignore").to_string(index=False))
    write_csv(table, bundled("data", "results", f"{name}.csv"))


def add(table: pd.DataFrame, name: str, keys: list[str]) -> None:
    """Rows take the place of stored ones with the same `keys`."""
    path = bundled("data", "results", f"{name}.csv")
    rows = pd.concat([*([pd.read_csv(path)] if path.exists() else []), table])
    print(table.to_string(index=False), flush=True)
    write_csv(rows.drop_duplicates([key for key in keys if key in rows], keep="last"), path)


def race(
    ours: Callable[[], object],
    peer: Callable[[], object],
    rounds: int = 7,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds of each, taking turns so that a busy machine slows both alike."""
    seconds: dict[str, list[float]] = {"ours_s": [], "peer_s": []}
    for _ in range(rounds):
        for times, run in zip(seconds.values(), (ours, peer), strict=True):
            started = clock()
            run()
            times.append(clock() - started)
    medians = {key: statistics.median(times) for key, times in seconds.items()}
    return medians | {"ratio": medians["ours_s"] / medians["peer_s"]}


def peak(*arguments: object) -> dict[str, float]:
    """The most memory that a `workbench` command holds."""
    # A child's peak starts from its parent's size, so a small process must stand between.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [
        sys.executable,
        "-c",
        script,
        sys.executable,
        "-m",
        "workbench",
        *map(str, arguments),
    ]
    unit = 1 if sys.platform == "darwin" else 1024
    return {"peak_mb": int(subprocess.check_output(command)) * unit / 1e6}
