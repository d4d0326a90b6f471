#!/usr/bin/env python3
"""Runs the comparisons with peers and the tests of scale, and charts their ratios.

    cargo build --release --bins --examples
    bench/all.py

Into --out go results.json, results.md and ratios.svg. A run replaces only its own results there, so
--only can repeat one. One that fails or is skipped does not stop the others, but fails the whole.
It needs root, and what each script says that it needs.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from chart import Bar, draw
from pairs import FLASHWEAVE, run
from scale import PARTS

HERE = Path(__file__).resolve().parent
RUNS = {
    "spdk": "target_vs_spdk.py",
    "library": "files_vs_moosefs.py",
    "shards": "files_vs_moosefs.py --streams 4 --size 512MiB",
    "python": "python_vs_moosefs.py",
    "mount": "mount_vs_peers.py",
    "fuse": "mount_vs_moosefs.py",
    "spread": "shards.py",
    "cores": "cores.py",
    **{part: f"scale.py --parts {part}" for part in PARTS},
    "fio": "bench_vs_tools.py --parts fio",
    "dlio": "bench_vs_tools.py --parts dlio",
}
SPDK, RAW = "One target core, beside SPDK", "The library, beside raw blocks"
LIBRARY, MOUNT = "The library, beside MooseFS", "The mount, beside the better of MooseFS and CephFS"
BEHIND = "The same, with write_behind"
# The chart: a group, a run, a pattern for cases, the goal, and the bar's name.
# Several cases under one name give their geometric mean. With no name, each has a bar.
GOALS = [
    (SPDK, "spdk", r"memory, \d", 1.25, "memory, mean of the cases"),
    (SPDK, "spdk", r"file, \d", 1.1, "a file, mean of the cases"),
    (SPDK, "spdk", r"memory with digests, \d", 1.4, "memory, with digests"),
    (RAW, "raw", r".*(read|checkpoint)", 0.9, None),
    (LIBRARY, "python", r"110 KiB shuffled epoch", 6, None),
    (LIBRARY, "shards", r"stream-read", 4, "shard read, 4 streams"),
    (MOUNT, "mount", r"shard|checkpoint|.*epoch$|random 4 KiB x8$", 3, None),
    (MOUNT, "mount", r"tar|rsync|git|ls|rm|.*append|write.*rename|.*ingest|unlink", 2, None),
    (MOUNT, "mount", r"chmod|create|readdir", 1.3, None),
    (BEHIND, "mount", r"tar|rsync|git|create", 5, None),
]
Results = dict[str, dict[str, Any]]


def tables(markdown: str) -> list[list[dict[str, str]]]:
    """Each table's rows, as cells by their titles."""
    found = []
    for is_table, lines in groupby(markdown.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            titles, _, *rows = ([it.strip(" *") for it in line.split("|")[1:-1]] for line in lines)
            found.append([dict(zip(titles, row, strict=False)) for row in rows])
    return found


def machine() -> dict[str, Any]:
    cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
        "version": run(FLASHWEAVE, "--version").strip(),
    }


def measure(name: str, more: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    script, *options = [*RUNS[name].split(), *more]
    python = arguments.python if name in ("python", "dlio") else sys.executable
    date, started = datetime.now(UTC), time.monotonic()
    command = [python, str(HERE / script), *options, "--dir", arguments.dir]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    return {
        "command": shlex.join([f"bench/{script}", *options]),
        "date": date.isoformat(timespec="seconds"),
        "seconds": round(time.monotonic() - started),
        "succeeded": done.returncode == 0,
        "machine": machine(),
        "markdown": done.stdout.strip(),
        "tables": tables(done.stdout),
    }


def bars(results: Results) -> Iterator[Bar]:
    for group, name, pattern, goal, label in GOALS:
        if not results.get(name, {}).get("succeeded"):
            continue
        found, side = [], "With write_behind" if group == BEHIND else "Flashweave"
        for row in chain.from_iterable(results[name]["tables"]):
            if side in row and re.match(pattern, row["Case"]):
                lowest, highest = map(float, row["Range"].split(" to "))
                case = label or row["Case"]
                found.append(Bar(group, case, float(row["Ratio"]), lowest, highest, goal))
        if label and len(ratios := [it.ratio for it in found]) > 1:
            mean = statistics.geometric_mean(ratios)
            found = [Bar(group, label, mean, min(ratios), max(ratios), goal)]
        yield from found


def section(name: str, result: dict[str, Any]) -> str:
    outcome = "" if result["succeeded"] else "**It failed, or was skipped.**\n\n"
    return f"## {name}\n\n    {result['command']}\n\n{outcome}{result['markdown']}\n\n"


def save(results: Results, out: Path) -> None:
    (out / "results.json").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    (out / "results.md").write_text("".join(section(*it) for it in results.items()))
    if found := list(bars(results)):
        (out / "ratios.svg").write_text(draw(found))
    else:
        (out / "ratios.svg").unlink(missing_ok=True)


def parse_arguments() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument(
        "--only",
        nargs="*",
        choices=RUNS,
        default=list(RUNS),
        metavar="RUN",
        help=f"of {', '.join(RUNS)}; with none, it only draws",
    )
    parser.add_argument(
        "--options",
        action="append",
        default=[],
        metavar="RUN=OPTIONS",
        help="more for one run's script, such as 'files=--files 100000'",
    )
    parser.add_argument(
        "--python", default=sys.executable, help="one with our wheel, PyTorch and DLIO"
    )
    parser.add_argument("--out", type=Path, default=HERE.parent / "target/bench")
    parser.add_argument("--dir", default="/var/tmp", help="for the drives")
    arguments = parser.parse_args()
    named = (it.partition("=") for it in arguments.options)
    arguments.options = {name: shlex.split(options) for name, _, options in named}
    if unknown := arguments.options.keys() - RUNS.keys():
        parser.error(f"--options names no run: {', '.join(unknown)}")
    if arguments.only and os.geteuid():
        parser.error("the benchmarks need root")
    if arguments.only and not FLASHWEAVE.exists():
        parser.error("build first: cargo build --release --bins --examples")
    if not shutil.which(arguments.python):
        parser.error(f"{arguments.python} is not a program")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    earlier = arguments.out / "results.json"
    results: Results = json.loads(earlier.read_text()) if earlier.exists() else {}
    save(results, arguments.out)
    for name in arguments.only:
        results[name] = measure(name, arguments.options.get(name, []), arguments)
        print(section(name, results[name]), end="", flush=True)
        save(results, arguments.out)
    if failed := [name for name in arguments.only if not results[name]["succeeded"]]:
        sys.exit(f"these failed, or were skipped: {', '.join(failed)}")


if __name__ == "__main__":
    main()
