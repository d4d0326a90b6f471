"""The faults. Each strikes one host, and returns when the cluster is whole again."""

import os
import shutil
import signal
import time

from cluster import FSDS, HOSTS, MOUNTS, TARGETS, wait_until

# Past the label, the catalog and the map.
DATA_OFFSET = 2 << 20
# These two are never restarted, so that a leak in either kind of daemon can add up.
SPARED = ["fsd3", "t4"]
MORTAL_FSDS = [fsd for fsd in FSDS if fsd not in SPARED]
MORTAL_TARGETS = [target for target in TARGETS if target not in SPARED]


def endure(random):
    """Most outages end before a repair would start, and some well after."""
    time.sleep(random.uniform(3, 6) if random.random() < 0.2 else random.uniform(0.1, 1.5))


def kill(cluster, random):
    host = random.choice(MORTAL_FSDS + MORTAL_TARGETS)
    cluster.kill(host)
    endure(random)
    cluster.start(host)
    return host


def stop(cluster, random, host=None):
    host = host or random.choice(HOSTS)
    cluster.processes[host].send_signal(signal.SIGSTOP)
    endure(random)
    cluster.processes[host].send_signal(signal.SIGCONT)
    return host


def stop_leader(cluster, random):
    return stop(cluster, random, cluster.leader())


def isolate(cluster, random):
    host = random.choice(HOSTS)
    cluster.cut(host, HOSTS)
    endure(random)
    cluster.heal(host)
    return host


def split(cluster, random):
    """One node loses only the metadata nodes, or only the mounts."""
    host = random.choice(FSDS + TARGETS)
    cluster.cut(host, random.choice([FSDS, MOUNTS]))
    endure(random)
    cluster.heal(host)
    return host


def scribble(path, start, random, count):
    """Overwrites some bytes in blocks of a file that are not holes."""
    with path.open("r+b", buffering=0) as file:
        end, blocks = os.fstat(file.fileno()).st_size, []
        try:
            while start < end:
                first = os.lseek(file.fileno(), start, os.SEEK_DATA)
                start = os.lseek(file.fileno(), first, os.SEEK_HOLE)
                blocks += range(first, start, 4096)
        except OSError:
            pass  # There is no more data.
        for block in random.sample(blocks, min(count, len(blocks))):
            os.pwrite(file.fileno(), random.randbytes(64), block + 16)
        os.fsync(file.fileno())


def damage_drive(cluster, random):
    host = random.choice(TARGETS)
    scribble(cluster.folder / host / "d0.img", DATA_OFFSET, random, 50)
    time.sleep(random.uniform(0, 1))
    cluster.command("scrub", "--wait")
    return host


def lose_drive(cluster, random):
    host = random.choice(MORTAL_TARGETS)
    cluster.kill(host)
    (cluster.folder / host / "d0.img").unlink()
    cluster.start(host)
    wait_until("it is back", cluster.is_up)
    cluster.command("target", "remove", f"{host}/d0")
    return host


def damage_metadata(cluster, random):
    host = random.choice(MORTAL_FSDS)
    cluster.kill(host)
    data = cluster.folder / host / "data"
    if suffix := random.choice(["store", "log?", None]):
        for path in data.glob(f"*.{suffix}"):
            scribble(path, 0, random, 40)
    else:
        shutil.rmtree(data)
    cluster.start(host)
    return host


# Each run goes through these in a new order, again and again.
ROUND = [
    *[kill] * 3,
    *[stop] * 2,
    stop_leader,
    *[isolate] * 2,
    split,
    damage_drive,
    lose_drive,
    damage_metadata,
]
