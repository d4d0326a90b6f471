"""CephFS with two copies, for the length of a `with` block. It needs a network namespace."""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from clusters import ADDRESS, wait_until
from pairs import run

MONITOR = f"[v2:{ADDRESS}:3300]"
QUIET = ("ms", "osd", "mds", "bluestore", "bluefs", "rocksdb", "client", "objecter")


def configuration(folder: Path, fsid: str) -> str:
    common = {
        "fsid": fsid,
        "mon host": MONITOR,
        "public addr": ADDRESS,
        **{f"auth {party} required": "none" for party in ("cluster", "service", "client")},
        **{f"debug {part}": "0/0" for part in QUIET},
        "run dir": folder,
        "log to file": "false",
        "mon cluster log to file": "false",
        "mon data avail crit": 1,
        "ms mon client mode": "crc",
        "osd pool default size": 2,
        "osd crush chooseleaf type": 0,
        "osd memory target": 1 << 30,
        "bluestore block size": 16 << 30,
        "mon data": folder / "mon",
        "mds data": folder / "mds",
        "osd data": folder / "osd$id",
    }
    return "[global]\n" + "".join(f"{key} = {value}\n" for key, value in common.items())


@contextmanager
def cephfs(folder: Path) -> Iterator[Path]:
    """A monitor, two OSDs on BlueStore, a metadata server, and a mount by `ceph-fuse`."""
    for name in ("mds", "osd0", "osd1", "mount"):
        (folder / name).mkdir(parents=True)
    config, mount, fsid = folder / "ceph.conf", folder / "mount", str(uuid.uuid4())
    config.write_text(configuration(folder, fsid))
    run("ip", "address", "replace", f"{ADDRESS}/32", "dev", "lo")

    def ceph(program: str, *arguments: str | Path) -> str:
        return run(program, "-c", config, *arguments)

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(program: str, *arguments: str | Path) -> None:
            command: list[str | Path] = [program, "-f", "-c", config, *arguments]
            child = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(child.kill)

        run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", MONITOR, folder / "monmap")
        ceph("ceph-mon", "--mkfs", "-i", "a", "--monmap", folder / "monmap")
        start("ceph-mon", "-i", "a")
        for number in "01":
            ceph("ceph", "osd", "new", name := str(uuid.uuid4()), number)
            ceph("ceph-osd", "-i", number, "--mkfs", "--osd-uuid", name)
            start("ceph-osd", "-i", number)
        for pool in ("metadata", "data"):
            ceph("ceph", "osd", "pool", "create", pool, "16")
        ceph("ceph", "fs", "new", "peer", "metadata", "data")
        start("ceph-mds", "-i", "a")
        wait_until("Ceph's metadata server", lambda: "up:active" in ceph("ceph", "mds", "stat"))
        start("ceph-fuse", mount)
        wait_until("Ceph's mount", mount.is_mount)
        stack.callback(run, "umount", "--lazy", mount)
        yield mount
