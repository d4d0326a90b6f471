"""Debian hosts under systemd-nspawn, on a bridge of their own, and Ansible to reach them.

This must be the first process of new network, mount and process namespaces.
"""

import contextlib
import json
import os
import pty
import re
import shutil
import stat
import subprocess
import threading
import time
from pathlib import Path

PLAYBOOKS = Path(__file__).resolve().parents[2] / "vagrant"
DISK_GROUP = 6
REBOOTED = 133


def run(*command, check=True, **options):
    done = subprocess.run(
        [str(it) for it in command],
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        | options,
        text=True,
        timeout=1200,
    )
    assert not (check and done.returncode), f"{command} has failed:\n{done.stdout}"
    return done


def wait_for(what, condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.3)
    return found


class Host:
    def __init__(self, site, name, number):
        self.site, self.name, self.address = site, name, f"192.0.2.{number}"
        self.folder, self.cgroup = site.work / name, site.cgroup / name
        self.root, self.drives, self.process = self.folder / "root", {}, None
        for it in self.root, self.folder / "changes", self.folder / "work", self.cgroup:
            it.mkdir(parents=True)
        layers = f"lowerdir={site.cache}/tree,upperdir=changes,workdir=work"
        run("mount", "-t", "overlay", "-o", layers, "overlay", "root", cwd=self.folder)
        shutil.copy(site.work / "id.pub", self.root / "home/admin/.ssh/authorized_keys")
        (self.root / "etc/hostname").write_text(f"{name}\n")
        (self.root / "etc/hosts").write_text(f"127.0.0.1 localhost {name}\n")
        run("ip", "netns", "add", name)
        run(*f"ip link add {name} up master hosts type veth peer eth0 netns {name}".split())
        for command in (
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            run("ip", "-n", name, *command.split())

    def add_drive(self, name, size="1G"):
        """It will be /dev/NAME there. Returns the file behind it."""
        image, node = self.folder / name, Path(f"/run/{self.name}-{name}")
        run("truncate", "--size", size, image)
        device = run("losetup", "--find", "--show", image).stdout.strip()
        # Detaching a device that is open takes effect when this process ends.
        os.open(device, os.O_RDONLY)
        run("losetup", "--detach", device)
        os.mknod(node, stat.S_IFBLK, Path(device).stat().st_rdev)
        node.chmod(0o660)
        os.chown(node, 0, DISK_GROUP)
        self.drives[name] = node
        return image

    def boot(self):
        command = [
            *("sh", "-c", 'echo $$ >"$0"/cgroup.procs && exec "$@"', self.cgroup),
            *("systemd-nspawn", "--boot", "--register=no", "--keep-unit", "--resolv-conf=off"),
            *("--machine", self.name, "--directory", self.root, "--link-journal=no"),
            f"--network-namespace-path=/run/netns/{self.name}",
            # So that the units' device policies and locked memory are real.
            *("--system-call-filter=bpf", "--capability=CAP_IPC_LOCK,CAP_NET_ADMIN"),
            *("--bind=/dev/fuse", f"--bind-ro={self.site.cache}/apt:/srv/apt"),
            *(f"--bind={node}:/dev/{name}" for name, node in self.drives.items()),
        ]
        console, terminal = pty.openpty()
        self.process = subprocess.Popen(
            command, stdin=terminal, stdout=terminal, stderr=terminal, start_new_session=True
        )
        os.close(terminal)
        threading.Thread(target=self.record, args=(console,), daemon=True).start()

    def record(self, console):
        with (self.folder / "console").open("ab", 0) as log, contextlib.suppress(OSError):
            while text := os.read(console, 4096):
                log.write(text)

    def await_ssh(self):
        def answers():
            assert self.process.poll() is None, (self.folder / "console").read_text()
            return self.run("true", check=False).returncode == 0

        wait_for(f"sshd on {self.name}", answers)

    def reboot(self):
        self.run("systemctl reboot", check=False)
        assert self.process.wait(120) == REBOOTED
        remove_cgroup(self.cgroup)
        self.cgroup.mkdir()
        self.boot()
        self.await_ssh()

    def run(self, script, check=True):
        """As root."""
        ssh = ("ssh", "-F", self.site.work / "ssh_config", self.address, "sudo", "sh", "-e")
        return run(*ssh, input=script, stdin=None, check=check)

    def output(self, script):
        return self.run(script).stdout.strip()

    def path(self, inside):
        """One of its paths, through its own mounts."""
        init = (self.cgroup / "payload/init.scope/cgroup.procs").read_text().split()[0]
        return Path(f"/proc/{init}/root{inside}")


def remove_cgroup(cgroup):
    (cgroup / "cgroup.kill").write_text("1")
    wait_for(
        "its processes to end", lambda: "populated 0" in (cgroup / "cgroup.events").read_text()
    )
    for folder, _, _ in os.walk(cgroup, topdown=False):
        Path(folder).rmdir()


class Site:
    def __init__(self, cache, work):
        assert os.getpid() == 1, "run scripts/test-deploy"
        self.cache, self.work, self.hosts = cache, work, {}
        run("mount", "-t", "tmpfs", "tmpfs", "/run")
        run("mount", "-t", "sysfs", "sysfs", "/sys")
        run("mount", "-t", "cgroup2", "cgroup2", "/sys/fs/cgroup")
        own = re.search("^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)[1]
        self.cgroup = Path("/sys/fs/cgroup", own, work.name)
        for command in (
            "link set lo up",
            "link add hosts up type bridge",
            "address add 192.0.2.254/24 dev hosts",
        ):
            run("ip", *command.split())
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", work / "id")
        host_key = (cache / "tree/etc/ssh/ssh_host_ed25519_key.pub").read_text()
        (work / "known_hosts").write_text(f"192.0.2.* {host_key}")
        (work / "ssh_config").write_text(
            f"User admin\nIdentityFile {work}/id\nUserKnownHostsFile {work}/known_hosts\n"
            "BatchMode yes\nConnectTimeout 10\nKexAlgorithms curve25519-sha256\n"
            "ControlMaster auto\nControlPath /run/ssh-%h\nControlPersist 10m\n"
        )

    def __enter__(self):
        self.cgroup.mkdir()
        return self

    def __exit__(self, *_):
        remove_cgroup(self.cgroup)

    def add(self, name):
        self.hosts[name] = Host(self, name, len(self.hosts) + 1)
        return self.hosts[name]

    def play(self, playbook, inventory, *arguments):
        """FLASHWEAVE_TEST_ANSIBLE may name another ansible-playbook than the one on PATH."""
        (self.work / "inventory.json").write_text(json.dumps(inventory))
        environment = os.environ | {
            "ANSIBLE_HOME": str(self.work / "ansible"),
            "ANSIBLE_SSH_ARGS": f"-F {self.work}/ssh_config",
            "LC_ALL": "C.UTF-8",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        program = os.environ.get("FLASHWEAVE_TEST_ANSIBLE", "ansible-playbook")
        command = (program, "-i", self.work / "inventory.json", playbook, *arguments)
        return run(*command, check=False, cwd=PLAYBOOKS, env=environment)
