"""Peak memory of one epoch of `lbd train --stream`, at N and at ten times N rows of Parquet."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

NUMBERS = 20


def write_rows(path: Path, rows: int) -> None:
    """The hardest layout to stream: a single row group, sorted by the target."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, NUMBERS))).add_prefix("x")
    table["town"] = random.choice(["North", "South", "East", "West"], rows)
    score = table["x0"] * table["x1"] + table["x2"] + (table["town"] == "North")
    table["label"] = np.where(score + random.normal(0, 0.5, rows) > 0, "yes", "no")
    table.sort_values("label").to_parquet(path, index=False, row_group_size=rows)


def measure(rows: int) -> str:
    """One row of the table, from a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        with ProcessPoolExecutor(1) as pool:  # a child inherits its parent's peak memory
            pool.submit(write_rows, path, rows).result()
        flags = ["--target", "label", "--stream", "--epochs", "1", "--no-baselines", "--json"]
        command = [Path(sys.executable).with_name("lbd"), "train", path, *flags]
        environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as run:
            output = run.stdout.read()
            _, status, usage = os.wait4(run.pid, 0)
        if status:
            sys.exit("lbd train failed.")
        megabytes = path.stat().st_size / 1e6
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    seconds, accuracy = usage.ru_utime + usage.ru_stime, json.loads(output)["metrics"]["accuracy"]
    return f"| {rows:,} | {megabytes:,.0f} | {peak:,.0f} | {seconds:.0f} | {accuracy:.3f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000, help="N")
    smaller = parser.parse_args().rows
    print("| Rows | File, MB | Peak memory, MB | CPU seconds | Test accuracy |")
    print("| --- " * 5 + "|")
    for size in (smaller, 10 * smaller):
        print(measure(size), flush=True)
