"""What the checks share. Each is a function of mounts, which a test in mod.rs names."""

import errno
import os
import random
import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@contextmanager
def fails(code):
    try:
        yield
    except OSError as error:
        assert error.errno == code, f"{error}, not {errno.errorcode[code]}"
    else:
        raise AssertionError(f"no {errno.errorcode[code]}")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def start(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def join(*pids):
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(pids)


def on_each(mounts, work):
    """Runs work(rank, mount) in a process for each mount, all at once."""
    join(*[start(work, rank, mount) for rank, mount in enumerate(mounts)])


def free_bytes(mount):
    status = os.statvfs(mount)
    return status.f_bavail * status.f_frsize


def main(functions):
    functions[sys.argv[1]](*map(Path, sys.argv[2:]))
