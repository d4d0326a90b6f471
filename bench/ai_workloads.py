#!/usr/bin/env python3
"""Measure a directory under the I/O patterns of model training.

    bench/ai_workloads.py DIR [--json FILE] [--scale N] [--only PHASE ...] [--drop all|client]
                              [--tree DIR]

Phases: shards (large sequential reads), checkpoint (write, fsync, rename, restore),
epoch (shuffled 110 KiB files), random (O_DIRECT reads, needs fio), metadata,
untar (tar x of the first 2,000 files of a source tree).
Every byte read is verified. Everything written goes in a temporary folder under DIR.

Caches are dropped before each read phase. "--drop all" (needs root) empties this machine's
page, dentry and inode caches, those of servers on the same machine included; "--drop client"
evicts only the pages of the files to be read. Neither reaches a FUSE daemon's own memory.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

KIB = 1 << 10
MIB = 1 << 20
BLOCK = 4 * KIB
SAMPLE = 110 * KIB
WORKERS = 8
SHARDS = 4
RANDOM_SECONDS = 2
DROP_CACHES = Path("/proc/sys/vm/drop_caches")
# Go's source, which scripts/test fetches.
TREE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "flashweave-tests/tree"
NOISE = random.Random(0).randbytes(MIB)

T = TypeVar("T")


class WorkloadError(Exception):
    """The file system returned something other than what was written."""


@dataclass(frozen=True)
class Metric:
    name: str
    value: float
    unit: str


@dataclass(frozen=True)
class DataFile:
    """A file of incompressible bytes in which each 4 KiB block starts with a unique stamp."""

    path: Path
    number: int
    size: int

    def chunks(self) -> Iterator[bytearray]:
        chunk = bytearray(NOISE[: min(MIB, self.size)])
        stamps = memoryview(chunk).cast("Q")[:: BLOCK // 8]
        for offset in range(0, self.size, MIB):
            first = (self.number << 32) + offset // BLOCK
            stamps[:] = array("Q", range(first, first + len(stamps)))
            remaining = self.size - offset
            yield chunk if remaining >= len(chunk) else chunk[:remaining]

    def write(self, *, fsync: bool = False) -> None:
        with self.path.open("wb") as file:
            file.writelines(self.chunks())
            if fsync:
                file.flush()
                os.fsync(file.fileno())

    def verify(self) -> None:
        with self.path.open("rb") as file:
            for index, expected in enumerate(self.chunks()):
                if expected != file.read(len(expected)):
                    raise WorkloadError(f"{self.path}: wrong bytes in MiB {index}")
            if file.read(1):
                raise WorkloadError(f"{self.path}: longer than the {self.size} bytes written")


@dataclass(frozen=True)
class Run:
    folder: Path
    scale: float
    drop: str
    tree: Path

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def drop_caches(self, paths: Sequence[Path] = ()) -> None:
        if self.drop == "all":
            os.sync()
            DROP_CACHES.write_text("3")
            return
        for path in paths:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed_slice(action: Callable[[T], object], items: Sequence[T]) -> list[tuple[float, float]]:
    spans = []
    for item in items:
        start = time.monotonic()
        action(item)
        spans.append((start, time.monotonic()))
    return spans


def in_parallel(action: Callable[[T], object], items: Sequence[T]) -> tuple[float, float]:
    """Apply action to each item in forked workers; return elapsed and p99 time, in seconds."""
    workers = min(WORKERS, len(items))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        jobs = [pool.submit(timed_slice, action, items[i::workers]) for i in range(workers)]
        spans = [span for job in jobs for span in job.result()]
    latencies = sorted(end - start for start, end in spans)
    elapsed = max(end for _, end in spans) - min(start for start, _ in spans)
    return elapsed, latencies[len(latencies) * 99 // 100]


def shards(run: Run) -> Iterator[Metric]:
    size_mib = run.scaled(128)
    files = [DataFile(run.folder / f"shard-{i}", i, size_mib * MIB) for i in range(SHARDS)]
    in_parallel(DataFile.write, files)
    run.drop_caches([file.path for file in files])
    elapsed, _ = in_parallel(DataFile.verify, files)
    yield Metric(f"shard read, {SHARDS} streams", SHARDS * size_mib / elapsed, "MiB/s")


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def checkpoint(run: Run) -> Iterator[Metric]:
    size_mib = run.scaled(512)
    draft = DataFile(run.folder / "model.tmp", 1, size_mib * MIB)
    final = DataFile(run.folder / "model", draft.number, draft.size)
    final.path.write_bytes(b"previous checkpoint")
    start = time.monotonic()
    draft.write(fsync=True)
    draft.path.replace(final.path)
    sync_folder(run.folder)
    yield Metric("checkpoint write+fsync+rename", size_mib / (time.monotonic() - start), "MiB/s")
    run.drop_caches([final.path])
    start = time.monotonic()
    final.verify()
    yield Metric("checkpoint restore", size_mib / (time.monotonic() - start), "MiB/s")


def epoch(run: Run) -> Iterator[Metric]:
    classes = [run.folder / f"class-{i}" for i in range(20)]
    for folder in classes:
        folder.mkdir()
    files = [
        DataFile(classes[i % len(classes)] / f"{i}.jpg", i, SAMPLE) for i in range(run.scaled(2000))
    ]
    elapsed, _ = in_parallel(DataFile.write, files)
    yield Metric("110 KiB ingest", len(files) / elapsed, "files/s")
    random.Random(1).shuffle(files)
    run.drop_caches([file.path for file in files])
    elapsed, p99 = in_parallel(DataFile.verify, files)
    yield Metric("110 KiB shuffled epoch", len(files) / elapsed, "files/s")
    yield Metric("110 KiB shuffled epoch p99", p99 * 1e6, "us")


def fio(path: Path, size_mib: int, *options: str) -> dict[str, Any]:
    """Run one fio job with a checksum and an offset in every 4 KiB; return its read statistics."""
    command = [
        "fio", "--name=job", f"--filename={path.name}", f"--size={size_mib}m", "--ioengine=psync",
        "--verify=crc32c", "--verify_interval=4k", "--verify_fatal=1", "--verify_state_save=0",
        "--fallocate=none", "--group_reporting", "--output-format=json", *options,
    ]  # fmt: skip
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, check=False)
    if done.returncode:
        raise WorkloadError(f"fio failed on {path}: {done.stderr.strip()[:500]}")
    statistics: dict[str, Any] = json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0][
        "read"
    ]
    return statistics


def random_reads(run: Run) -> Iterator[Metric]:
    path, size_mib = run.folder / "records", run.scaled(512)
    fio(path, size_mib, "--rw=write", "--bs=1m", "--do_verify=0", "--end_fsync=1")
    for kib, readers in ((4, 1), (4, WORKERS), (128, WORKERS)):
        run.drop_caches([path])
        statistics = fio(
            path, size_mib, "--rw=randread", f"--bs={kib}k", "--direct=1", f"--numjobs={readers}",
            "--time_based", f"--runtime={RANDOM_SECONDS}",
        )  # fmt: skip
        name = f"random {kib} KiB x{readers}"
        yield Metric(name, statistics["iops"], "IOPS")
        yield Metric(f"{name} p99", statistics["clat_ns"]["percentile"]["99.000000"] / 1e3, "us")


def create(path: Path) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))


def metadata(run: Run) -> Iterator[Metric]:
    paths = [run.folder / f"entry-{i}" for i in range(run.scaled(2000))]
    yield Metric("create, one folder", len(paths) / in_parallel(create, paths)[0], "ops/s")
    run.drop_caches()
    yield Metric("stat", len(paths) / in_parallel(os.stat, paths)[0], "ops/s")
    run.drop_caches()
    start = time.monotonic()
    names = os.listdir(run.folder)  # noqa: PTH208 (making paths would be timed too)
    elapsed = time.monotonic() - start
    if sorted(names) != sorted(path.name for path in paths):
        raise WorkloadError(f"{run.folder}: the listing differs from the files created")
    yield Metric("readdir", len(names) / elapsed, "entries/s")
    yield Metric("unlink", len(paths) / in_parallel(os.unlink, paths)[0], "ops/s")


def tar(folder: Path, *options: str, names: bytes = b"") -> None:
    command = ["tar", f"--directory={folder}", *options]
    done = subprocess.run(command, input=names, capture_output=True, check=False)
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace")
        raise WorkloadError(f"tar failed in {folder}: {said.strip()[:500]}")


def untar(run: Run) -> Iterator[Metric]:
    found = (it for it in run.tree.rglob("*") if it.is_file() and not it.is_symlink())
    files = sorted(it.relative_to(run.tree) for it in found)[: run.scaled(2000)]
    if not files:
        raise WorkloadError(f"{run.tree} has no files")
    folders = {parent for file in files for parent in file.parents[:-1]}
    names = b"\0".join(map(os.fsencode, sorted([*folders, *files])))
    with tempfile.NamedTemporaryFile(suffix=".tar") as file:
        archive, owner = f"--file={file.name}", (f"--owner={os.getuid()}", f"--group={os.getgid()}")
        listed = ("--no-recursion", "--null", "--files-from=-")
        tar(run.tree, "--create", archive, *owner, *listed, names=names)
        start = time.monotonic()
        tar(run.folder, "--extract", "--preserve-permissions", archive)
        sync_folder(run.folder)
        elapsed = time.monotonic() - start
        run.drop_caches([run.folder / it for it in files])
        tar(run.folder, "--compare", archive)
    yield Metric("tar x of a source tree", len(files) / elapsed, "files/s")


PHASES: dict[str, Callable[[Run], Iterator[Metric]]] = {
    "shards": shards,
    "checkpoint": checkpoint,
    "epoch": epoch,
    "random": random_reads,
    "metadata": metadata,
    "untar": untar,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_drop = "all" if os.access(DROP_CACHES, os.W_OK) else "client"
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply sizes and file counts")
    parser.add_argument("--only", nargs="+", choices=PHASES, default=list(PHASES), metavar="PHASE")
    parser.add_argument("--drop", choices=("all", "client"), default=default_drop)
    parser.add_argument("--tree", type=Path, default=TREE, metavar="DIR", help="for untar")
    arguments = parser.parse_args()
    if not arguments.directory.is_dir():
        parser.error(f"{arguments.directory} is not a directory")
    if arguments.scale <= 0:
        parser.error("--scale must be positive")
    if "random" in arguments.only and not shutil.which("fio"):
        parser.error("the random phase needs fio")
    if "untar" in arguments.only and not arguments.tree.is_dir():
        parser.error(f"{arguments.tree} is missing: scripts/test fetches it, or pass --tree")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    start = time.monotonic()
    metrics = []
    for phase in arguments.only:
        with tempfile.TemporaryDirectory(prefix=f"ai-{phase}-", dir=arguments.directory) as folder:
            run = Run(Path(folder), arguments.scale, arguments.drop, arguments.tree)
            for metric in PHASES[phase](run):
                print(f"{metric.name:<32}{metric.value:>12,.0f} {metric.unit}", flush=True)
                metrics.append(metric)
    seconds = time.monotonic() - start
    print(f"all reads verified; drop={arguments.drop}, scale={arguments.scale:g}, {seconds:.0f} s")
    if arguments.json:
        report = {
            "directory": str(arguments.directory),
            "scale": arguments.scale,
            "drop": arguments.drop,
            "seconds": seconds,
            "metrics": [asdict(metric) for metric in metrics],
        }
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (OSError, WorkloadError) as error:
        sys.exit(f"ai-workloads: {error}")
