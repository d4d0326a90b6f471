#!/usr/bin/env python3
"""How the work of one machine's cluster grows with its cores. It prints Markdown.

For each number of cores it starts a cluster with memory drives, and confines that and its clients
to those cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from clusters import flashweave
from pairs import FLASHWEAVE, positive

MIB = 1 << 20
CLIENTS = 8


def together(lab: Path, clients: int, work: str, *options: str) -> dict[str, dict[str, float]]:
    """The phases of a `flashweave bench` that several processes share, by name."""
    command = [str(FLASHWEAVE), "--cluster", str(lab), "bench", "--json", "--work", work, *options]
    command += ["--hosts", str(clients), "--run", f"{work[:4]}{clients}"]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(clients)]
    reports = [child.communicate()[0] for child in children]
    if any(child.returncode for child in children):
        sys.exit(f"`flashweave bench --work {work}` failed")
    return {it["name"]: it for it in json.loads(max(reports, key=len))["results"]}


def measure(lab: Path) -> dict[str, float]:
    rates: dict[str, float] = {}
    for clients, who in ((1, "one client"), (CLIENTS, f"{CLIENTS} clients")):
        size = f"{4096 // clients}MiB"
        streams = together(lab, clients, "stream,random", "--streams", "4", "--size", size)
        names = together(lab, clients, "metadata", "--files", str(40_000 // clients))
        rates |= {
            f"{who}: write, MiB/s": streams["stream-write"]["bytes_per_second"] / MIB,
            f"{who}: read, MiB/s": streams["stream-read"]["bytes_per_second"] / MIB,
            f"{who}: 4 KiB reads a second": streams["random-read"]["operations_per_second"],
            f"{who}: creates a second": names["create"]["operations_per_second"],
            f"{who}: `stat` calls a second": names["stat"]["operations_per_second"],
        }
    return rates


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    doubling = [1 << n for n in range(1, len(cores).bit_length())]
    parser.add_argument("--cores", type=positive, nargs="+", default=doubling or [1])
    parser.add_argument("--dir", default="/var/tmp", help="for the metadata")
    options = parser.parse_args()
    if max(options.cores) > len(cores):
        parser.error(f"this process may use only {len(cores)} cores")
    columns = []
    for count in options.cores:
        os.sched_setaffinity(0, cores[:count])
        with (
            tempfile.TemporaryDirectory(dir=options.dir) as name,
            flashweave(Path(name), targets=4, drive="memory") as lab,
        ):
            columns.append(measure(lab))
    print("| Work | " + " | ".join(f"{count} cores" for count in options.cores) + " |")
    print("|---|" + "--:|" * len(columns))
    for work in columns[0]:
        print(f"| {work} | " + " | ".join(f"{it[work]:,.0f}" for it in columns) + " |")


if __name__ == "__main__":
    main()
