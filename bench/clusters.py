"""Our cluster, MooseFS and a pass-through FUSE, each for the length of a `with` block."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pairs import FLASHWEAVE, run

# MooseFS refuses a chunk server on 127.0.0.1. This is on the private namespace's loopback.
ADDRESS = "192.0.2.1"
# Both sides free deleted space in the background, which must not run into the next measurement.
SETTLE_SECONDS = 3
FUSE_EXAMPLES = Path("/usr/share/doc/libfuse3-dev/examples")


def wait_until(what: str, condition: Callable[[], bool], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {what}")
        time.sleep(0.1)


def listens(port: int) -> bool:
    return bool(run("ss", "-Hltn", f"sport = :{port}"))


@contextmanager
def moosefs(folder: Path) -> Iterator[Path]:
    """A master that syncs its change log, two chunk servers that sync their chunks, and a mount."""
    with ExitStack() as stack:

        def start(*command: str | Path) -> None:
            log = stack.enter_context((folder / "moosefs.log").open("a"))
            child = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(child.kill)

        def server(program: str, name: str, port: int, **settings: object) -> None:
            common = {"WORKING_USER": "root", "WORKING_GROUP": "root", "NICE_LEVEL": 0}
            lines = {**common, "DISABLE_OOM_KILLER": 0, "DATA_PATH": folder / name, **settings}
            config = folder / f"{name}.cfg"
            config.write_text("".join(f"{key} = {value}\n" for key, value in lines.items()))
            start(program, "-f", "-c", config, "start")
            wait_until(name, lambda: listens(port))

        run("ip", "address", "replace", f"{ADDRESS}/32", "dev", "lo")
        for name in ("master", "store1/data", "store2/data", "mount"):
            (folder / name).mkdir(parents=True)
        exports, mount = folder / "exports.cfg", folder / "mount"
        exports.write_text(f"{ADDRESS} / rw,alldirs,admin,maproot=0:0\n")
        (folder / "master/metadata.mfs").write_text("MFSM NEW")
        server("mfsmaster", "master", 9421, EXPORTS_FILENAME=exports, CHANGELOG_SAVE_MODE=2)
        for name, port in (("store1", 9431), ("store2", 9432)):
            disks = folder / f"{name}.disks"
            disks.write_text(f"{folder / name / 'data'}\n")
            own = {"HDD_CONF_FILENAME": disks, "CSSERV_LISTEN_PORT": port}
            server(
                "mfschunkserver", name, port, MASTER_HOST=ADDRESS, HDD_FSYNC_BEFORE_CLOSE=1, **own
            )
        start("mfsmount", "-f", "-H", ADDRESS, "-o", "mfsnice=0,mfsallowoomkiller", mount)
        wait_until("the mount", mount.is_mount)
        stack.callback(run, "umount", "--lazy", mount)
        run("mfssetgoal", "2", mount)
        run("mfssettrashtime", "0", mount)

        def has_two_copies() -> bool:
            (mount / "probe").unlink(missing_ok=True)
            run("dd", "if=/dev/zero", f"of={mount / 'probe'}", "count=1", "conv=fsync")
            return "copy 2" in run("mfsfileinfo", mount / "probe")

        wait_until("both chunk servers", has_two_copies)
        yield mount


@contextmanager
def flashweave(folder: Path, targets: int, meta: int = 3, drive: str = "file") -> Iterator[Path]:
    lab = folder / "lab"
    try:
        shape = ("--targets", str(targets), "--meta", str(meta), "--drive-size", "8GiB")
        run(FLASHWEAVE, "up", "--dir", lab, *shape, "--drive", drive)
        # A new cluster's first scrub would read what is written within its first second.
        wait_until("the first scrub", lambda: ask(lab, "status").get("scrub") is not None)
        yield lab
    finally:
        run(FLASHWEAVE, "down", "--dir", lab)


@contextmanager
def mounted(lab: Path, mount: Path, *options: str) -> Iterator[Path]:
    mount.mkdir()
    run(FLASHWEAVE, "mount", "--cluster", lab, "--log", mount.with_suffix(".log"), *options, mount)
    try:
        yield mount
    finally:
        run(FLASHWEAVE, "unmount", "--lazy", mount)


@contextmanager
def pass_through(folder: Path, like: Path) -> Iterator[Path]:
    """libfuse's example over one local copy, with the read-ahead of the mount `like`.

    It has no network, checksums or durable closes, so it shows what FUSE itself allows.
    """

    def read_ahead(mount: Path) -> Path:
        device = mount.stat().st_dev
        return Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")

    program, source, mount = (folder / f"pass-{it}" for it in ("program", "source", "mount"))
    flags = run("pkg-config", "fuse3", "--cflags", "--libs").split()
    code = Path(__file__).with_name("pass_through.c")
    run("cc", "-O2", "-I", FUSE_EXAMPLES, code, "-o", program, *flags)
    source.mkdir()
    mount.mkdir()
    # It keeps a descriptor for each file that the kernel knows.
    allow_all_descriptors()
    options = f"source={source},cache=always,writeback"
    with subprocess.Popen([program, "-f", "-o", options, mount]) as child, ExitStack() as stack:
        stack.callback(child.kill)
        wait_until("the pass-through mount", mount.is_mount)
        stack.callback(run, "umount", "--lazy", mount)
        read_ahead(mount).write_text(read_ahead(like).read_text())
        yield mount


def ask(lab: Path, *arguments: str | Path) -> Any:
    """The report of one of our commands."""
    return json.loads(run(FLASHWEAVE, "--cluster", lab, *arguments, "--json"))


def bench(lab: Path, *arguments: str | Path) -> dict[str, Any]:
    """The phases of `flashweave bench`, by name."""
    return {it["name"]: it for it in ask(lab, "bench", *arguments)["results"]}


def allow_all_descriptors() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def drop_caches() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def settle() -> None:
    time.sleep(SETTLE_SECONDS)
    run("sync")
