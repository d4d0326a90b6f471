#!/usr/bin/env python3
"""Our mount beside MooseFS's with sync on, under the workloads of model training.

It needs root, and Debian's moosefs-master, moosefs-chunkserver, moosefs-client, fuse3 and fio.
docs/performance.md has the method and the results.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from clusters import flashweave, moosefs, settle
from pairs import FLASHWEAVE, Pairs, enter_private_network, in_turn, print_table, run

WORKLOADS = Path(__file__).with_name("ai_workloads.py")
PHASES = ["shards", "checkpoint", "epoch", "random", "metadata"]


def measure(mount: Path, phase: str, report: Path) -> dict[tuple[str, str], float]:
    """One phase's rates, by name and unit."""
    run(sys.executable, WORKLOADS, mount, "--only", phase, "--json", report)
    settle()
    metrics = json.loads(report.read_text())["metrics"]
    return {(it["name"], it["unit"]): it["value"] for it in metrics if it["unit"] != "us"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=3, help="fresh starts of both clusters")
    parser.add_argument("--pairs", type=int, default=3, help="pairs of runs in each start")
    parser.add_argument("--meta", type=int, default=1, help="our metadata nodes; MooseFS has one")
    parser.add_argument("--only", nargs="+", choices=PHASES, default=PHASES, metavar="PHASE")
    parser.add_argument("--dir", default="/var/tmp", help="where both keep their data")
    arguments = parser.parse_args()
    if not shutil.which("mfsmaster"):
        sys.exit("skipped: MooseFS is not installed")
    enter_private_network()
    results: dict[tuple[str, str], Pairs] = defaultdict(Pairs)
    for start in range(arguments.starts):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.dir)))
            lab = stack.enter_context(flashweave(folder, targets=2, meta=arguments.meta))
            mounts = (folder / "ours", stack.enter_context(moosefs(folder)))
            mounts[0].mkdir()
            run(FLASHWEAVE, "mount", "--cluster", lab, "--log", folder / "mount.log", mounts[0])
            stack.callback(run, FLASHWEAVE, "unmount", "--lazy", mounts[0])
            for pair in range(arguments.pairs):
                for phase in arguments.only:
                    sides = [partial(measure, it, phase, folder / "report.json") for it in mounts]
                    ours, theirs = in_turn(start * arguments.pairs + pair, *sides)
                    for case in ours:
                        results[case].add(ours[case], theirs[case])
    print_table("MooseFS", results)


if __name__ == "__main__":
    main()
