#!/usr/bin/env python3
"""Whether `flashweave bench` measures what other tools do, on our mount. Ratios should be near 1.

fio   the same sequential and random I/O: bandwidth and latency
dlio  MLPerf Storage's own generator, on npz files: the accelerators' utilisation. It decodes what
      it reads, which takes CPU, so both also run under a cap that makes storage the limit.

It needs root, fio, and for DLIO a Python with PyTorch, in which:

    pip install --no-deps dlio-benchmark==2.0.0
    pip install mpi4py mpich hydra-core h5py pandas psutil
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from clusters import ask, bench, drop_caches, flashweave, mounted, settle
from pairs import Pairs, enter_private_network, in_turn, positive, print_table, run

MIB = 1 << 20
RANDOM_SECONDS = 2
CAP = "100MiB/s"
# The bytes of a sample, and the samples of a batch.
WORKLOADS = {"cosmoflow": (2_828_486, 1), "unet3d": (146_600_628, 7)}
Figures = dict[tuple[str, str], float]
Side = Callable[[], Figures]
Options = argparse.Namespace


def figures(write: float, read: float, iops: float, p50_us: float, p99_us: float) -> Figures:
    return {
        ("write and sync", "MiB/s"): write / MIB,
        ("read", "MiB/s"): read / MIB,
        ("random 4 KiB x8", "IOPS"): iops,
        ("random 4 KiB x8, p50", "µs"): p50_us,
        ("random 4 KiB x8, p99", "µs"): p99_us,
    }


def fio(lab: Path, mount: Path, options: Options) -> Iterator[tuple[Side, Side]]:
    def ours() -> Figures:
        sizes = f"--size={options.mib}MiB", f"--time={RANDOM_SECONDS}s", "--threads=8"
        write, read, random = bench(lab, mount, "--work=stream,random", *sizes).values()
        rates = write["bytes_per_second"], read["bytes_per_second"], random["operations_per_second"]
        return figures(*rates, random["latency"]["p50_us"], random["latency"]["p99_us"])

    def job(way: str, *more: str) -> Any:
        file = f"--filename={mount / 'fio'}", f"--size={options.mib}m", "--fallocate=none"
        # As ours: through the page cache, from which the file is dropped first, and with no hints.
        how = "--ioengine=psync", "--invalidate=1", "--fadvise_hint=0", "--thread"
        report = "--name=job", "--group_reporting", "--output-format=json"
        return json.loads(run("fio", *report, *file, *how, *more))["jobs"][0][way]

    def theirs() -> Figures:
        write = job("write", "--rw=write", "--bs=1m", "--end_fsync=1", "--create_on_open=1")
        read = job("read", "--rw=read", "--bs=1m")
        how = "--rw=randread", "--bs=4k", "--numjobs=8", "--norandommap", "--randrepeat=0"
        random = job("read", *how, "--time_based", f"--runtime={RANDOM_SECONDS}")
        (mount / "fio").unlink()
        times = (random["clat_ns"]["percentile"][f"{it}.000000"] / 1e3 for it in (50, 99))
        return figures(write["bw_bytes"], read["bw_bytes"], random["iops"], *times)

    yield ours, theirs


def run_dlio(mount: Path, options: Options, name: str, files: int, train: bool) -> Path:
    """Makes a data set, or trains on it for one epoch. It returns the folder of the results."""
    results = mount.parent / "dlio"
    settings = {
        "framework": "pytorch",
        "reader.data_loader": "pytorch",
        "dataset.format": "npz",
        "dataset.data_folder": mount / name,
        "dataset.num_files_train": files,
        "dataset.record_length_stdev": 0,
        "train.epochs": 1,
        "workflow.generate_data": not train,
        "workflow.train": train,
        "workflow.checkpoint": False,
        "checkpoint.checkpoint_folder": results / "checkpoints",
        "output.folder": results,
    }
    changes = (f"++workload.{key}={value}" for key, value in settings.items())
    program = options.python, Path(__file__).with_name("run_dlio.py")
    run(*program, f"workload={name}_h100", f"hydra.run.dir={results}", *changes)
    return results


def dlio(lab: Path, mount: Path, options: Options) -> Iterator[tuple[Side, Side]]:
    def ours(name: str, case: str, files: int) -> Figures:
        size, time = f"--size={files * WORKLOADS[name][0]}", f"--time={options.seconds}s"
        found = bench(lab, mount, f"--work={name}", size, time)[name]
        return {(case, "‰"): found["utilisation"] * 1000}

    def theirs(name: str, case: str, files: int) -> Figures:
        drop_caches()
        summary = run_dlio(mount, options, name, files, train=True) / "summary.json"
        percent = json.loads(summary.read_text())["metric"]["train_au_mean_percentage"]
        return {(case, "‰"): percent * 10}

    def cap(rate: str | None) -> None:
        policy = mount.parent / "policy.toml"
        policy.write_text("[tenant.default]\n" + (f'max_bandwidth = "{rate}"\n' if rate else ""))
        ask(lab, "qos", "apply", policy)

    for name in options.workloads:
        sample_bytes, batch = WORKLOADS[name]
        # Four batches are read at once, and an epoch of a few would be over when the first came.
        files = max(options.mib * MIB // sample_bytes // batch, 16) * batch
        run_dlio(mount, options, name, files, train=False)
        for rate in (None, CAP):
            cap(rate)
            case = f"{name}: utilisation" + (f", held to {rate}" if rate else "")
            yield partial(ours, name, case, files), partial(theirs, name, case, files)
        cap(None)
        shutil.rmtree(mount / name)


PARTS = {"fio": fio, "dlio": dlio}


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--pairs", type=positive, default=5, help="pairs of runs of each case")
    parser.add_argument("--mib", type=positive, default=1024, help="of the file, or the data set")
    parser.add_argument("--seconds", type=positive, default=10, help="that we train for")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=["cosmoflow"],
        help="unet3d needs 66 GB of disk",
    )
    parser.add_argument("--python", default=sys.executable, help="one that has DLIO")
    parser.add_argument("--dir", default="/var/tmp", help="for the drives")
    options = parser.parse_args()
    if "fio" in options.parts and not shutil.which("fio"):
        sys.exit("skipped: fio is not installed")
    if "dlio" in options.parts:
        find = "import importlib.util as it; print(it.find_spec('dlio_benchmark') or '', end='')"
        if not run(options.python, "-c", find):
            sys.exit(f"skipped: {options.python} has no DLIO; see --help")
    enter_private_network()
    with (
        tempfile.TemporaryDirectory(dir=options.dir) as folder,
        flashweave(Path(folder), targets=4) as lab,
        mounted(lab, Path(folder).resolve() / "mount") as mount,
    ):
        for part in options.parts:
            results: dict[tuple[str, str], Pairs] = defaultdict(Pairs)
            for sides in PARTS[part](lab, mount, options):
                for pair in range(options.pairs):
                    ours, theirs = in_turn(pair, *(partial(settled, side) for side in sides))
                    for case in ours:
                        results[case].add(ours[case], theirs[case])
            print_table(part, results, "flashweave bench")
            print(flush=True)


def settled(side: Side) -> Figures:
    settle()
    return side()


if __name__ == "__main__":
    main()
