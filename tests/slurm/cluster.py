"""Debian's Slurm, with a controller here and three nodes that run slurmd and sshd.

This must run in new network, mount and process namespaces. It lays Slurm and our package over /usr,
and changes /etc, in those alone. The nodes share /home, and each has a drive of its own.
"""

import os
import subprocess
import time
from pathlib import Path

NODES = ["gpu01", "gpu02", "gpu03"]
USER = "ada"
HOME = Path("/home") / USER
DRIVE = "/mnt/nvme"

SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd/%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=1
Prolog=/usr/libexec/flashweave/slurm/prolog
Epilog=/usr/libexec/flashweave/slurm/epilog
PrologFlags=Alloc,DeferBatch
NodeName=gpu[01-03] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def run(*command, check=True, **options):
    done = subprocess.run(
        [str(it) for it in command],
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        | options,
        text=True,
        timeout=300,
    )
    assert not (check and done.returncode), f"{command} has failed:\n{done.stdout}"
    return done.stdout


def wait_for(what, condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)


def as_user(script, check=True):
    return run("runuser", "-u", USER, "--", "bash", "-ec", script, cwd=HOME, check=check)


class Site:
    def __init__(self, work, tree):
        assert os.getppid() == 1, "run scripts/test-slurm"
        self.work, self.daemons = work, {}
        os.environ["PATH"] = "/usr/sbin:/usr/bin"
        self.lay_out(tree)
        self.make_accounts()
        self.wire()

    def boot(self):
        run("mungekey", "--create")
        run("munged", "--force", "--log-file=/run/munge/log", "--seed-file=/run/munge/seed")
        Path("/etc/slurm/slurm.conf").write_text(SLURM_CONF)
        self.start("head", "slurmctld", "-D")
        for node in NODES:
            self.start(node, "/usr/sbin/sshd", "-De", "-f", "/etc/ssh/test_config")
            self.start(node, "slurmd", "-D", "-N", node)
        wait_for("the nodes", lambda: self.states() == {"idle"})

    def lay_out(self, tree):
        for top in "usr", "etc":
            changes, spare = self.work / top, self.work / f"{top}.work"
            changes.mkdir()
            spare.mkdir()
            lower = f"{self.work}/package/{top}:{tree}/{top}:/{top}"
            layers = f"lowerdir={lower},upperdir={changes},workdir={spare}"
            run("mount", "-t", "overlay", "-o", layers, "overlay", f"/{top}")
        for folder in "/run", "/home", "/root", "/mnt":
            run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
        for folder in "/run/munge", "/run/sshd", "/run/slurmd", "/etc/munge", DRIVE:
            Path(folder).mkdir(exist_ok=True)
        # Installing would have made these links, and udev this mode.
        for daemon in Path("/usr/sbin").glob("slurm*-wlm"):
            run("ln", "-sf", daemon, str(daemon).removesuffix("-wlm"))
        run("mknod", "--mode=666", "/run/fuse", "c", 10, 229)
        run("mount", "--bind", "/run/fuse", "/dev/fuse")

    def make_accounts(self):
        run("useradd", "--create-home", "--no-log-init", "--shell=/bin/bash", "-p", "*", USER)
        run("useradd", "--system", "--no-log-init", "sshd", check=False)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/host_key")
        host_key = Path("/run/host_key.pub").read_text()
        Path("/etc/ssh/ssh_known_hosts").write_text(f"gpu* {host_key}")
        Path("/etc/ssh/test_config").write_text(
            "HostKey /run/host_key\nPidFile none\nUsePAM yes\nLogLevel ERROR\n"
        )
        keys = (
            "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519; cp ~/.ssh/{*.pub,authorized_keys}"
        )
        as_user(f"mkdir ~/.ssh; {keys}")
        run("bash", "-ec", f"mkdir ~/.ssh; {keys}", env=os.environ | {"HOME": "/root"})

    def wire(self):
        run("hostname", "head")
        names = "127.0.0.1 localhost\n192.0.2.254 head\n"
        for command in (
            "link set lo up",
            "link add hosts up type bridge",
            "address add 192.0.2.254/24 dev hosts",
        ):
            run("ip", *command.split())
        for number, node in enumerate(NODES, 1):
            names += f"192.0.2.{number} {node}\n"
            (self.work / node).mkdir()
            (self.work / node).chmod(0o1777)
            script = (
                f"hostname {node}; mount --bind {self.work / node} {DRIVE}; echo; exec sleep inf"
            )
            command = ["unshare", "--net", "--mount", "--uts", "sh", "-ec", script]
            holder = self.daemons[node] = subprocess.Popen(command, stdout=subprocess.PIPE)
            assert holder.stdout.readline()
            link = f"ip link add {node} up master hosts type veth peer eth0 netns {holder.pid}"
            run(*link.split())
            address = f"ip address add 192.0.2.{number}/24 dev eth0"
            self.on(node, f"{address}; ip link set eth0 up; ip link set lo up")
        Path("/etc/hosts").write_text(names)

    def enter(self, node):
        return (
            [] if node == "head" else ["nsenter", "-n", "-m", "-u", f"-t{self.daemons[node].pid}"]
        )

    def on(self, node, script):
        return run(*self.enter(node), "bash", "-ec", script)

    def start(self, node, *command):
        name = f"{node}-{Path(command[0]).name}"
        with (self.work / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                [*self.enter(node), *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def states(self):
        return set(run("sinfo", "--noheader", "--Node", "--format=%t", check=False).split())

    def leftovers(self):
        """Files, mounts and processes."""
        files = [f"{node}/{it.name}" for node in NODES for it in (self.work / node).iterdir()]
        mounts = [it for node in NODES for it in self.on(node, "cat /proc/mounts").splitlines()]
        processes = run("ps", "-eo", "args").splitlines()
        return (
            files
            + [it for it in mounts if f" {DRIVE}/" in it]
            + [it for it in processes if "/usr/bin/flashweave" in it]
        )

    def show_logs(self):
        for log in [*self.work.glob("*.log"), *HOME.glob("*.log"), *HOME.glob("*.out")]:
            print(f"-- {log.name}", *log.read_text().splitlines()[-12:], sep="\n")
        print("-- left over", *self.leftovers(), sep="\n")
