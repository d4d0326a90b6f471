#!/usr/bin/env python3
"""How metadata work spreads over fsd's threads, and over the metadata nodes.

Each client runs `flashweave bench --work metadata` in a fileset of its own. The same clients run
against one shard, against many, and against many on six nodes. It needs no root.
"""

import argparse
import os
import re
import tempfile
import tomllib
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from clusters import ask, bench, wait_until
from pairs import FLASHWEAVE, positive, run

APPLIED = re.compile(r'^flashweave_raft_applied_index\{.*group="(shard\d*)".*\} (\S+)$', re.M)
# Threads that did less than this part of their node's work are not listed.
LISTED_SHARE = 0.01


@contextmanager
def cluster(options: argparse.Namespace, nodes: int, shards: int) -> Iterator[Path]:
    """A lab with a fileset for each client, once its replicas and leaders are in their places."""
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        lab = Path(folder) / "lab"
        shape = ["--meta", str(nodes), "--shards", str(shards), "--targets", "2", "--metrics"]
        threads = ["--meta-threads", str(options.threads)] if options.threads else []

        def is_settled() -> bool:
            listed = ask(lab, "shard", "list")
            leads = Counter(it["leader"] for it in listed)
            is_even = max(leads.values()) <= -(-shards // nodes)
            return is_even and all(len(it["nodes"]) == 3 and not it["moving_to"] for it in listed)

        try:
            run(FLASHWEAVE, "up", "--dir", lab, *shape, *threads, "--drive-size", "8GiB")
            for client in range(options.shards):
                ask(lab, "fileset", "create", f"fw:/{client}", "--shard", str(client % shards + 1))
            wait_until("the shards to settle", is_settled)
            yield lab
        finally:
            if (lab / "lab.toml").exists():
                run(FLASHWEAVE, "down", "--dir", lab)


def cpu_ns(node: Path) -> Counter[tuple[str, str]]:
    """The CPU time of each of a node's threads, by its name and its id."""
    times: Counter[tuple[str, str]] = Counter()
    for task in Path(f"/proc/{int((node / 'pid').read_text())}/task").iterdir():
        try:
            name = (task / "comm").read_text().strip()
            times[name, task.name] = int((task / "schedstat").read_text().split()[0])
        except (FileNotFoundError, ProcessLookupError):
            # A thread of the pool for blocking work has ended.
            continue
    return times


def applied(node: Path) -> Counter[str]:
    """How many entries each of a node's shards has applied."""
    address = tomllib.loads((node / "fsd.toml").read_text())["metrics"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics") as page:
        found = APPLIED.findall(page.read().decode())
    return Counter({group: int(float(index)) for group, index in found})


def drive(lab: Path, options: argparse.Namespace) -> float:
    """Runs all clients at once. Returns their durable creates a second, until the last is done."""
    work = ("--work", "metadata", "--files", str(options.files), "--threads", str(options.depth))
    with ThreadPoolExecutor(options.shards) as pool:
        reports = list(pool.map(lambda it: bench(lab, f"fw:/{it}", *work), range(options.shards)))
    return float(options.shards * options.files / max(it["create"]["seconds"] for it in reports))


def describe_threads(times: Counter[tuple[str, str]]) -> str:
    total = times.total()
    listed = [(name, ns / total) for (name, _), ns in times.most_common()]
    shares = [f"{name} {share:.0%}" for name, share in listed if share >= LISTED_SHARE]
    return f"{total / 1e9:.1f} | {listed[0][1]:.0%} | {', '.join(shares)}"


def measure(options: argparse.Namespace, node_count: int, shards: int) -> float:
    with cluster(options, node_count, shards) as lab:
        nodes = [lab / f"fsd{number}" for number in range(1, node_count + 1)]
        before = [(cpu_ns(node), applied(node)) for node in nodes]
        rate = drive(lab, options)
        spent = [
            (cpu_ns(node) - times, applied(node) - indexes)
            for node, (times, indexes) in zip(nodes, before, strict=True)
        ]
    changes: Counter[str] = Counter()
    for _, entries in spent:
        changes |= entries
    print(f"\n{node_count} nodes, {shards} shards: {rate:,.0f} durable creates a second\n")
    print("| Node | Share of the changes applied | CPU seconds | Busiest thread | Threads |")
    print("|---|---|---|---|---|")
    for node, (times, entries) in zip(nodes, spent, strict=True):
        share = entries.total() / changes.total()
        print(f"| {node.name} | {share:.0%} | {describe_threads(times)} |", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=positive, default=8, help="and as many clients")
    parser.add_argument("--files", type=positive, default=16_384, help="for each client")
    parser.add_argument("--depth", type=positive, default=16, help="each client's threads")
    parser.add_argument("--threads", type=positive, help="each fsd's [default: by the cores]")
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="where the labs go")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores; {options.shards} clients of {options.files:,} files each")
    one, many, wide = (
        measure(options, nodes, shards)
        for nodes, shards in ((3, 1), (3, options.shards), (6, options.shards))
    )
    print(f"\nCreates beside one shard's: {many / one:.2f} on 3 nodes, and {wide / one:.2f} on 6")


if __name__ == "__main__":
    main()
