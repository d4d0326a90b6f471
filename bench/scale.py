#!/usr/bin/env python3
"""Many files, connections, clients and targets, on one machine. It prints Markdown.

raw          the library's striped files, beside plain NVMe on the same targets
creates      batched, durable creates, with three metadata nodes
files        ten million files beside one million: times, memory, restarts and a new replica
connections  a target's memory for 10,000 idle connections
clients      2,000 processes open one data set at once, and 256 write one checkpoint
growth       a lease and a writer's admission, with 500 drives and 10,000 writers and with 4 and 10
locks        handing a lock on, with 2 waiters and with 1,000
links        bandwidth with 1, 2, 4 and 8 targets, each held to 50 MB/s in either direction

It needs root, tc, and `cargo build --release --bins --examples`.
docs/reference/performance.md has the method and the results.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from clusters import allow_all_descriptors, ask, bench, flashweave, settle, wait_until
from pairs import FLASHWEAVE, Pairs, enter_private_network, in_turn, positive, print_table, run

CROWD, IDLE, TREE = (FLASHWEAVE.parent / "examples" / name for name in ("crowd", "idle", "tree"))
MIB = 1 << 20
LINK_BYTES_PER_SECOND = 50_000_000
CHECKPOINT_BYTES = {"8b": 105e9, "405b": 5.29e12}
# Contents of this size live in the metadata, so ten million files need no room on the drives.
TINY_BYTES = 16
DATA_SET_FILES, SAMPLE_BYTES, SAMPLES_EACH = 2000, 110 << 10, 64
CATCH_UP_SECONDS = 1800
DRIVES_TO_A_TARGET = 10
IDLE_SECONDS = 4
Options = argparse.Namespace


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for cells in (titles, ["---"] * len(titles), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()


def nodes(lab: Path, role: str) -> list[Any]:
    return [node for node in ask(lab, "status")["nodes"] if node["role"] == role]


def memory_bytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def cpu_seconds(pids: Iterable[int]) -> float:
    """What these processes have used so far, in all their threads."""
    # This is the number that clock_getcpuclockid gives on Linux.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def pids_of(lab: Path, role: str) -> list[int]:
    return [node["pid"] for node in nodes(lab, role)]


def tree_command(lab: Path, *arguments: object) -> list[str]:
    return ["env", f"FLASHWEAVE_CLUSTER={lab}/cluster.toml", *map(str, (TREE, *arguments))]


def tree(lab: Path, *arguments: object) -> dict[str, float]:
    figures: dict[str, float] = json.loads(run(*tree_command(lab, *arguments)))
    return figures


def checkpoint(model: str, mib: int) -> tuple[str, str]:
    return f"--model={model}", f"--scale={mib * MIB / CHECKPOINT_BYTES[model]}"


def raw(folder: Path, options: Options) -> None:
    def rates(lab: Path, *work: str) -> dict[str, float]:
        phases = bench(lab, f"--size={options.mib}MiB", *work)
        settle()
        return {name: it["bytes_per_second"] / MIB for name, it in phases.items()}

    results: dict[tuple[str, str], Pairs] = defaultdict(Pairs)
    file_work = ("--work=stream,checkpoint", *checkpoint("8b", options.mib))
    block_work = ("--work=block", "--time=10ms")
    cases = [
        ("striped read", "stream-read", "block-read", 1),
        ("two-copy write, one file", "stream-write", "block-write", 2),
        ("two-copy checkpoint, 8 ranks", "checkpoint-save", "block-write", 2),
    ]
    for drive in options.drives:
        for start in range(options.starts):
            with (
                tempfile.TemporaryDirectory(dir=folder) as here,
                flashweave(Path(here), targets=4, drive=drive) as lab,
            ):
                sides = (partial(rates, lab, *file_work), partial(rates, lab, *block_work))
                for pair in range(options.pairs):
                    ours, plain = in_turn(start * options.pairs + pair, *sides)
                    for name, phase, peer, copies in cases:
                        results[f"{drive}, {name}", "MiB/s"].add(ours[phase], plain[peer] / copies)
    print_table("Raw blocks, halved for writes", results)
    print()


def creates(folder: Path, options: Options) -> None:
    rates = []
    for _ in range(options.starts):
        with tempfile.TemporaryDirectory(dir=folder) as here, flashweave(Path(here), 2) as lab:
            rates.append(tree(lab, "fill", 0, options.creates, TINY_BYTES)["per_second"])
            # This reads some of them back.
            tree(lab, "time", options.creates, 0.2)
    figures = f"{statistics.median(rates):,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}"
    table(["Files", "Creates a second", "Range"], [[f"{options.creates:,}", *figures]])


@dataclass
class Forest:
    """A cluster that holds so many files, and the most memory that any of its fsd has had."""

    lab: Path
    count: int
    peak_bytes: int = 0

    def note_memory(self) -> None:
        peaks = (memory_bytes(node["pid"], "VmHWM") for node in nodes(self.lab, "fsd"))
        self.peak_bytes = max(self.peak_bytes, *peaks)

    def is_whole(self, replicas: int) -> bool:
        found = nodes(self.lab, "fsd")
        return sum(it["state"] == "up" and not it.get("lagging") for it in found) == replicas

    def crash(self) -> float:
        """Kills all three fsd, and tells how long it is until all serve, and files are read."""
        self.note_memory()
        for pid in pids_of(self.lab, "fsd"):
            os.kill(pid, signal.SIGKILL)
        started = time.monotonic()
        run(FLASHWEAVE, "up", "--dir", self.lab)
        wait_until("the replicas", partial(self.is_whole, 3))
        tree(self.lab, "time", self.count, 0)
        return time.monotonic() - started

    def grow_under_load(self) -> list[str]:
        command = tree_command(self.lab, "load", self.count)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as load:
            started = time.monotonic()
            # It stops waiting for the new node after 30 s, and leaves it running.
            add = [FLASHWEAVE, "up", "--dir", self.lab, "--add-meta=1"]
            added = subprocess.run(list(map(str, add)), capture_output=True, text=True, check=False)
            if added.returncode and "does not serve after" not in added.stderr:
                sys.exit(added.stderr)
            wait_until("the new replica", partial(self.is_whole, 4), CATCH_UP_SECONDS)
            seconds, output = time.monotonic() - started, load.communicate()[0]
        if load.returncode:
            sys.exit("a request failed while the new replica caught up")
        self.note_memory()
        meanwhile = json.loads(output)
        rate, slowest = meanwhile["per_second"], meanwhile["slowest_seconds"]
        return [f"{seconds:.1f} s", f"{rate:,.0f} a second", f"{slowest:.2f} s"]


def files(folder: Path, options: Options) -> None:
    with flashweave(folder / "large", 2) as large, flashweave(folder / "small", 2) as small:
        forests = [Forest(large, options.files), Forest(small, options.files // 10)]
        rows: list[list[str]] = []
        for forest in forests:
            rate = tree(forest.lab, "fill", 0, forest.count, TINY_BYTES)["per_second"]
            # Just after a load, the most of the log is left to apply again.
            rows.append([f"{forest.count:,}", f"{rate:,.0f}", f"{forest.crash():.1f} s"])
        settle()
        times: dict[tuple[str, str], Pairs] = defaultdict(Pairs)
        for pair in range(options.starts * options.pairs):
            sides = (partial(tree, it.lab, "time", it.count, 2) for it in forests)
            many, few = in_turn(pair, *sides)
            for name in many:
                times[name, "µs"].add(many[name], few[name])
        print_table(f"{forests[1].count:,} files", times, f"{forests[0].count:,} files")
        print(flush=True)
        for forest, row in zip(forests, rows, strict=True):
            row += [*forest.grow_under_load(), f"{forest.peak_bytes / MIB:,.0f} MiB"]
    titles = ["Files", "Creates a second", "Restart of all fsd", "A new replica"]
    table([*titles, "Requests meanwhile", "The slowest", "Peak memory of an fsd"], rows)


def connections(folder: Path, options: Options) -> None:
    with flashweave(folder, 1, meta=1) as lab:
        disk = ask(lab, "namespace", "create", "a", "--target=t1", "--size=1G", "--allow-any-host")
        pid = nodes(lab, "target")[0]["pid"]
        before, started = memory_bytes(pid, "VmRSS"), time.monotonic()
        # A host has an admin queue and an I/O queue.
        count = (options.connections + 1) // 2
        command = [str(IDLE), f"{disk['host']}:{disk['port']}", disk["nqn"], str(count)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hosts:
            assert hosts.stdout
            if not hosts.stdout.readline():
                sys.exit("the hosts could not all connect")
            seconds = time.monotonic() - started
            settle()
            seen = ask(lab, "top", "--interval=5s")["targets"][0]
            grown = memory_bytes(pid, "VmRSS") - before
        if hosts.returncode:
            sys.exit("some hosts could no longer read")
    if (held := seen["connections"]) < options.connections:
        sys.exit(f"the target holds only {held} connections")
    row = [f"{held:,}", f"{seconds:.1f} s", f"{grown / held / 1024:.1f} KiB"]
    titles = ["Connections", "Made in", "Resident memory each, idle", "Of a reactor"]
    table(titles, [[*row, f"{max(seen['reactors_busy']):.1%}"]])


def together(
    command: Sequence[str], count: int, output: Path, daemons: Sequence[int]
) -> tuple[list[float], int, float]:
    """Starts so many processes, and ends the input of all at once.

    It returns how long each that succeeded took from then, how many failed, and the seconds of
    CPU that the daemons have used meanwhile.
    """
    gate, opener = os.pipe()
    with output.open("a") as out:
        start = partial(subprocess.Popen, command, stdin=gate, stdout=out)
        try:
            running = {child.pid: child for child in (start() for _ in range(count))}
            settle()
        finally:
            started, cpu = time.monotonic(), cpu_seconds(daemons)
            os.close(opener)
            os.close(gate)
    ends = []
    while running:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        if running.pop(ended.si_pid).wait() == 0:
            ends.append(time.monotonic() - started)
    return ends, count - len(ends), cpu_seconds(daemons) - cpu


def spread(seconds: Sequence[float]) -> list[str]:
    """The first, the median, the last, and Jain's index of the rates: 1 if all are equal."""
    if not seconds:
        return [""] * 4
    rates = [1 / it for it in seconds]
    fairness = sum(rates) ** 2 / len(rates) / sum(it * it for it in rates)
    ends = min(seconds), statistics.median(seconds), max(seconds)
    return [*(f"{it:.1f} s" for it in ends), f"{fairness:.2f}"]


def clients(folder: Path, options: Options) -> None:
    with flashweave(folder, 4) as lab:
        tree(lab, "fill", 0, DATA_SET_FILES, SAMPLE_BYTES)
        fsds, rows = pids_of(lab, "fsd"), []
        for samples in (1, SAMPLES_EACH):
            read = tree_command(lab, "read", DATA_SET_FILES, samples)
            ends, failed, cpu = together(read, options.readers, folder / "read", fsds)
            what = f"connect, list, and read {samples} of the files of 110 KiB"
            each = f"{cpu / options.readers * 1e3:.2f} ms"
            rows.append([f"{options.readers:,}", what, failed, *spread(ends), each])

        save = [str(FLASHWEAVE), f"--cluster={lab}", "bench", "--work=checkpoint", "--json"]
        # 512 ranks, which a power of two of writers shares evenly.
        save += checkpoint("405b", options.writers * options.writer_mib)
        save += [f"--hosts={options.writers}", "--run=scale", "--threads=1"]
        _, failed, _ = together(save, options.writers, folder / "report", fsds)
        hosts = [] if failed else json.loads((folder / "report").read_text())["hosts"]
        for phase, verb in enumerate(("save", "load")):
            seconds = [host["results"][phase]["seconds"] for host in hosts]
            what = f"{verb} {options.writer_mib} MiB of one checkpoint"
            rows.append([options.writers, what, failed, *spread(seconds), ""])
    titles = ["Processes", "Each does", "Failed", "The first ends", "Half have", "The last"]
    table([*titles, "Fairness", "CPU of all fsd, for each"], rows)
    if any(row[2] for row in rows):
        sys.exit("some clients failed")


@dataclass
class Crowd:
    """The example of that name, and the daemons whose CPU its orders cost."""

    process: subprocess.Popen[str]
    # Those of fsd, and those of the targets.
    pids: tuple[list[int], list[int]]

    def order(self, words: str) -> int:
        assert self.process.stdin
        assert self.process.stdout
        print(words, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline() or sys.exit(f"the order {words!r} failed"))

    def spend(self, work: Callable[[], object]) -> tuple[float, list[float]]:
        """How long some work takes, and the seconds of CPU that each kind of daemon uses."""
        started, before = time.monotonic(), [cpu_seconds(it) for it in self.pids]
        work()
        used = [cpu_seconds(it) - first for it, first in zip(self.pids, before, strict=True)]
        return time.monotonic() - started, used

    def idle_cores(self) -> list[float]:
        seconds, used = self.spend(partial(time.sleep, IDLE_SECONDS))
        return [it / seconds for it in used]

    def cost(self, words: str, idle_cores: Sequence[float]) -> list[float]:
        """Microseconds for each time: until it is done, of fsd's CPU, and of the targets'.

        What the daemons would have used anyway is taken off.
        """
        done: list[int] = []
        seconds, used = self.spend(lambda: done.append(self.order(words)))
        extra = (it - idle * seconds for it, idle in zip(used, idle_cores, strict=True))
        return [it / done[0] * 1e6 for it in (seconds, *extra)]


@contextmanager
def crowd(lab: Path) -> Iterator[Crowd]:
    command = ["env", f"FLASHWEAVE_CLUSTER={lab}/cluster.toml", str(CROWD)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield Crowd(it, (pids_of(lab, "fsd"), pids_of(lab, "target")))


def add_drives(lab: Path, each: int) -> None:
    """Restarts a lab with so many drives in each target. The new ones are memory."""
    run(FLASHWEAVE, "down", "--dir", lab)
    for config in lab.glob("*/targetd.toml"):
        more = (f'[[drive]]\nname = "d{n}"\nkind = "memory"\nsize = "8GiB"' for n in range(1, each))
        config.write_text("\n".join([config.read_text(), *more]))
    run(FLASHWEAVE, "up", "--dir", lab)


def compare(titles: Sequence[str], costs: dict[str, Sequence[list[list[float]]]]) -> None:
    """Prints the medians of each work's costs at the small and the large size, and their ratio."""
    rows = []
    for work, sizes in costs.items():
        for at, kind in enumerate(("time", "CPU of all fsd", "CPU of all targets")):
            small, large = (statistics.median(it[at] for it in runs) for runs in sizes)
            # Work that does not involve the targets leaves only noise there.
            if small > 5:
                rows.append(
                    [work, kind, f"{small:,.0f} µs", f"{large:,.0f} µs", f"{large / small:.2f}"]
                )
    table(["Work", "Cost", *titles, "Ratio"], rows)


def growth(folder: Path, options: Options) -> None:
    # Two columns lie on four drives at either size. Four lie on eight only in the large cluster.
    works = {
        f"{order} {options.repeats} {columns}": f"{what}, {columns} columns"
        for columns in (2, 4)
        for order, what in (("lease", "lease and seal"), ("admit", "a new writer's whole life"))
    }
    large = (-(-options.growth_drives // DRIVES_TO_A_TARGET), DRIVES_TO_A_TARGET)
    sizes = [(4, 1, 10), (*large, options.growth_writers)]
    costs: dict[str, Sequence[list[list[float]]]] = {it: ([], []) for it in works.values()}
    with ExitStack() as stack:
        crowds = []
        for size, (targets, each, _) in enumerate(sizes):
            lab = stack.enter_context(flashweave(folder / str(size), targets))
            if each > 1:
                add_drives(lab, each)
            crowds.append(stack.enter_context(crowd(lab)))
        settle()
        # The large crowd goes first, since the small one's leases would run out meanwhile.
        renewals = [partial(crowds[size].order, f"writers {sizes[size][2]}") for size in (1, 0)]
        for renew in renewals:
            renew()
        cores = [many.idle_cores() for many in crowds]
        for _ in range(options.pairs):
            for order, work in works.items():
                for size, many in enumerate(crowds):
                    for renew in renewals:
                        renew()
                    costs[work][size].append(many.cost(order, cores[size]))
    titles = [f"{targets * each:,} drives, {writers:,} writers" for targets, each, writers in sizes]
    idle = ([name, *(f"{it:.1%}" for it in used)] for name, used in zip(titles, cores, strict=True))
    compare(titles, costs)
    table(["Idle, with", "Of a core, all fsd", "All targets"], idle)


def locks(folder: Path, options: Options) -> None:
    counts, runs = (2, options.waiters), defaultdict(list)
    with flashweave(folder, 2) as lab, crowd(lab) as many:
        cores = many.idle_cores()
        for _ in range(options.pairs):
            for waiters in counts:
                runs[waiters].append(many.cost(f"lock {options.repeats} {waiters}", cores))
    compare([f"{it:,} waiters" for it in counts], {"hand a lock on": [runs[it] for it in counts]})


def limit_links(ports: Sequence[int]) -> None:
    """Gives each port a queue of its own for either direction. Metadata passes freely."""
    run("tc", "qdisc", "replace", "dev", "lo", "root", "handle", "1:", "htb")
    ends = [(end, port) for port in ports for end in ("sport", "dport")]
    for number, (end, port) in enumerate(ends, 1):
        rate = f"rate {LINK_BYTES_PER_SECOND * 8}bit burst 256k cburst 256k quantum 65536"
        run(*f"tc class add dev lo parent 1: classid 1:{number} htb {rate}".split())
        match = f"u32 match ip {end} {port} 0xffff flowid 1:{number}"
        run(*f"tc filter add dev lo parent 1: protocol ip {match}".split())


def on_slow_links(folder: Path, targets: int, copies: int, mib: int) -> list[float]:
    """The bytes a second that one file is written and read at."""
    # One disk under eight targets would be slower than their links.
    with (
        tempfile.TemporaryDirectory(dir=folder) as here,
        flashweave(Path(here), targets, meta=1, drive="memory") as lab,
    ):
        ask(lab, "layout", "set", "fw:/", f"--stripe-count={targets}", f"--copies={copies}")
        limit_links([node["addresses"][0]["port"] for node in nodes(lab, "target")])
        try:
            phases = bench(lab, "--work=stream", f"--size={mib * targets}MiB")
        finally:
            run("tc", "qdisc", "delete", "dev", "lo", "root")
    return [phases[name]["bytes_per_second"] for name in ("stream-write", "stream-read")]


def links(folder: Path, options: Options) -> None:
    rows = []
    for copies in (1, 2):
        fewest: list[float] = []
        for targets in sorted(it for it in options.targets if it >= copies):
            write, read = on_slow_links(folder, targets, copies, options.link_mib)
            parts = [it / targets / LINK_BYTES_PER_SECOND for it in (write * copies, read)]
            fewest = fewest or parts
            row: list[object] = [targets, copies]
            for rate, part, first in zip((write, read), parts, fewest, strict=True):
                row += [f"{rate / 1e6:.0f} MB/s", f"{part:.0%}", f"{part / first:.0%}"]
            rows.append(row)
    each = ("{}", "{}, of the links' sum", "{}, in step")
    table(
        ["Targets", "Copies", *(it.format(way) for way in ("Write", "Read") for it in each)], rows
    )


PARTS: dict[str, Callable[[Path, Options], None]] = {
    part.__name__: part
    for part in (raw, creates, files, connections, clients, growth, locks, links)
}


def parse_arguments() -> Options:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="for the drives")
    for name, default, meaning in [
        ("starts", 3, "raw, creates: fresh clusters"),
        ("pairs", 3, "raw, files, growth, locks: pairs of runs, for each start"),
        ("mib", 1024, "raw: the size of a run"),
        ("creates", 1_000_000, "creates: how many"),
        ("files", 10_000_000, "files: the larger count; a tenth are in one directory"),
        ("connections", 10_000, "connections: how many"),
        ("readers", 2000, "clients: those that open the data set"),
        ("writers", 256, "clients: those that write the checkpoint"),
        ("writer-mib", 16, "clients: what each of those writes"),
        ("growth-drives", 500, "growth: the large cluster's, ten to a target"),
        ("growth-writers", 10_000, "growth: the large cluster's"),
        ("repeats", 1000, "growth, locks: how often a run does its work"),
        ("waiters", 1000, "locks: the larger count"),
        ("link-mib", 256, "links: the size of the file, for each target"),
    ]:
        parser.add_argument(
            f"--{name}",
            type=positive,
            default=default,
            metavar="N",
            help=f"{meaning} ({default:,})",
        )
    drives = ["memory", "file"]
    parser.add_argument("--drives", nargs="+", choices=drives, default=drives, help="raw")
    parser.add_argument("--targets", nargs="+", type=positive, default=[1, 2, 4, 8], help="links")
    options = parser.parse_args()
    if options.files < 10:
        parser.error("--files must be at least 10")
    if 512 % options.writers:
        parser.error("--writers must be a power of two, up to 512")
    if not all(it.exists() for it in (CROWD, IDLE, TREE)):
        sys.exit("build first: cargo build --release --bins --examples")
    return options


def main() -> None:
    options = parse_arguments()
    enter_private_network()
    allow_all_descriptors()
    for name in options.parts:
        with tempfile.TemporaryDirectory(dir=options.dir.resolve()) as folder:
            PARTS[name](Path(folder), options)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
