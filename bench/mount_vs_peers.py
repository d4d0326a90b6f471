#!/usr/bin/env python3
"""Our mount beside MooseFS's and CephFS's, under everyday work and training's I/O.

It needs root, tar, rsync, git, fio, and Debian's moosefs-master, moosefs-chunkserver,
moosefs-client, ceph-mon, ceph-osd, ceph-mds, ceph-fuse and ceph-common.
docs/reference/performance.md has the method and the results.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Container
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ai_workloads import PHASES
from ceph import cephfs
from clusters import flashweave, moosefs, mounted, settle
from pairs import enter_private_network, in_rotation, positive, run

HERE = Path(__file__).parent
OURS, BEHIND, PEERS = "Flashweave", "With write_behind", ("MooseFS", "CephFS")
WRITTEN_BEHIND = ("tar x", "rsync -a", "git clone", "create, one folder", "110 KiB ingest")
# For each side and case, the rate in each round.
Rates = dict[str, dict[str, list[float]]]


def measure(mount: Path, report: Path, program: str, *options: str) -> dict[str, float]:
    run(sys.executable, HERE / program, mount, *options, "--json", report)
    settle()
    metrics = json.loads(report.read_text())["metrics"]
    return {it["name"]: it["value"] for it in metrics if it["unit"] != "us"}


def compare(rates: Rates, ours: str, only: Container[str] | None = None) -> None:
    """Prints each side's median, and our ratio to the peer that was better in each round."""
    print(f"| Case | {ours} | {' | '.join(PEERS)} | Ratio | Range |\n|---|--:|--:|--:|--:|---|")
    for case in (it for it in rates[ours] if only is None or it in only):
        sides = [rates[side][case] for side in (ours, *PEERS)]
        ratios = [own / max(peers) for own, *peers in zip(*sides, strict=True)]
        medians = " | ".join(f"{statistics.median(it):,.0f}" for it in sides)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {case} | {medians} | {statistics.median(ratios):.2f} | {spread} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    usual = [it for it in PHASES if it != "untar"]
    parser.add_argument("--phases", nargs="+", choices=usual, default=usual, metavar="PHASE")
    parser.add_argument("--dir", default="/var/tmp", help="where all keep their data")
    arguments = parser.parse_args()
    if not (shutil.which("mfsmaster") and shutil.which("ceph-mds")):
        sys.exit("skipped: MooseFS or Ceph is not installed")
    enter_private_network()
    rates: Rates = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.dir)))
        lab = stack.enter_context(flashweave(folder, targets=4))
        mounts = {
            OURS: stack.enter_context(mounted(lab, folder / "ours")),
            BEHIND: stack.enter_context(mounted(lab, folder / "behind", "-owrite_behind")),
            "MooseFS": stack.enter_context(moosefs(folder)),
            "CephFS": stack.enter_context(cephfs(folder / "ceph")),
        }
        works = [("everyday_workloads.py",), ("ai_workloads.py", "--only", *arguments.phases)]
        for number in range(arguments.rounds):
            for work in works:
                sides = [partial(measure, it, folder / "json", *work) for it in mounts.values()]
                for side, cases in zip(mounts, in_rotation(number, sides), strict=True):
                    for case, rate in cases.items():
                        rates[side][case].append(rate)
    compare(rates, OURS)
    compare(rates, BEHIND, WRITTEN_BEHIND)


if __name__ == "__main__":
    main()
