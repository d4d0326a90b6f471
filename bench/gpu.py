#!/usr/bin/env python3
"""Loading into a GPU, beside reading into host memory and beside the safetensors library.

It needs a GPU, and a Python with our wheel, PyTorch and safetensors. The drives are memory, and the
safetensors library reads a local file from the page cache.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import clusters
import flashweave
import flashweave.torch as fw
import safetensors.torch
import torch
from pairs import Pairs, in_turn, positive, print_table

MIB = 1 << 20
TENSOR_MIB = 32


def rate(mib: int, load: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    load()
    torch.cuda.synchronize()
    return mib / (time.perf_counter() - started)


def measure(folder: Path, mib: int, pairs: int) -> None:
    count, local = max(mib // TENSOR_MIB, 1), folder / "weights"
    weights = {f"w{n}": torch.randn(TENSOR_MIB * MIB // 4, device="cuda") for n in range(count)}
    fs, mib = flashweave.connect(), count * TENSOR_MIB
    fw.save_safetensors(weights, "/weights")
    safetensors.torch.save_file(weights, local)
    pinned = torch.empty(fs.stat("/weights").st_size, dtype=torch.uint8, pin_memory=True)
    tensor = torch.empty_like(pinned, device="cuda")
    cases: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "`read_into` a CUDA tensor, beside a pinned one": (
            partial(fs.read_into, "/weights", tensor),
            partial(fs.read_into, "/weights", pinned),
        ),
        "`load_safetensors`, beside the library on the page cache": (
            partial(fw.load_safetensors, "/weights", "cuda"),
            partial(safetensors.torch.load_file, local, "cuda"),
        ),
    }
    results: dict[tuple[str, str], Pairs] = defaultdict(Pairs)
    for name, (ours, theirs) in cases.items():
        ours(), theirs()
        for number in range(pairs):
            sides = partial(rate, mib, ours), partial(rate, mib, theirs)
            results[name, "MiB/s"].add(*in_turn(number, *sides))
    loaded = fw.load_safetensors("/weights", "cuda")
    assert all(torch.equal(loaded[name], it) for name, it in weights.items())
    assert torch.equal(tensor.cpu(), pinned)
    print_table("The other", results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=positive, default=4096)
    parser.add_argument("--pairs", type=positive, default=5)
    parser.add_argument("--dir", default="/var/tmp")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.dir) as name,
        clusters.flashweave(Path(name), targets=4, drive="memory") as lab,
    ):
        os.environ["FLASHWEAVE_CLUSTER"] = str(lab)
        measure(Path(name), options.mib, options.pairs)


if __name__ == "__main__":
    main()
