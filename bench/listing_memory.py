#!/usr/bin/env python3
"""The memory that an `ImageFolder` of a million files takes, in a process and in its workers.

It needs a Python that has our release wheel and torch, and 9 GB of disk.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path
from typing import IO

import flashweave
import flashweave.torch as fw
import torch
from clusters import flashweave as our_cluster

WORKERS = 8


def fill(lab: Path, files: int) -> None:
    """Names like ImageNet's, a thousand to a class. The size is just too large for the inode."""
    with flashweave.connect(lab) as fs:
        for label in range(files // 1000):
            fs.makedirs(folder := f"/train/n{label:08}")
            fs.write_many((f"{folder}/n{label:08}_{n:05}.JPEG", bytes(600)) for n in range(1000))


def size_of(file: IO[bytes]) -> int:
    return len(file.read())


def status_mib(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def share_mib(pid: int | str | None) -> float:
    """A process's share of the listing: a page that n processes map counts 1/n in each."""
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return sum(map(int, re.findall(r"(?s)flashweave-listing.*?\nPss:\s*(\d+)", smaps))) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--dir", default="/var/tmp", help="where the cluster keeps its data")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.dir) as folder,
        our_cluster(Path(folder), targets=2, meta=1) as lab,
    ):
        filler = multiprocessing.Process(target=fill, args=(lab, arguments.files))
        filler.start()
        filler.join()
        before, started = status_mib("VmRSS"), time.monotonic()
        images = fw.ImageFolder("/train", loader=size_of, client=lab)
        print(f"{len(images):,} files listed in {time.monotonic() - started:.1f} s")
        print(f"the process grew by {status_mib('VmRSS') - before:.0f} MiB")
        print(f"and at its peak by {status_mib('VmHWM') - before:.0f} MiB")
        for method in ("fork", "spawn"):
            loader = torch.utils.data.DataLoader(
                images, 256, True, num_workers=WORKERS, multiprocessing_context=method
            )
            batches = iter(loader)
            for _ in range(20 * WORKERS):
                next(batches)
            workers = [child.pid for child in multiprocessing.active_children()]
            total = sum(map(share_mib, ["self", *workers]))
            print(f"with {len(workers)} workers by {method}, all map {total:.0f} MiB of listing")
            del batches


if __name__ == "__main__":
    main()
