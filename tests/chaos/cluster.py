"""A cluster whose nodes and mounts each have a network namespace, joined by one bridge.

All of them are made inside namespaces of this process's own, so nothing outlives it.
"""

import json
import subprocess
import time
from pathlib import Path

FSDS = ["fsd1", "fsd2", "fsd3"]
TARGETS = ["t1", "t2", "t3", "t4"]
MOUNTS = ["m1", "m2"]
HOSTS = FSDS + TARGETS + MOUNTS


def run(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def wait_until(what, condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


def address(host):
    return f"192.0.2.{10 + HOSTS.index(host)}"


def inside(host):
    return ["nsenter", f"--net=/run/netns/{host}"]


class Cluster:
    def __init__(self, binary, folder):
        self.binary, self.folder, self.processes = binary, folder, {}
        self.lay_network()
        self.write_configurations()
        for node in FSDS + TARGETS:
            self.start(node)
        wait_until("all nodes are up", self.is_up)
        for mount in MOUNTS:
            self.start(mount)
            wait_until("it is mounted", self.mount_point(mount).is_mount)

    def lay_network(self):
        Path("/run/netns").mkdir(exist_ok=True)
        run("mount", "-t", "tmpfs", "none", "/run/netns")
        run("ip", "link", "add", "switch", "up", "type", "bridge")
        run("ip", "address", "add", "192.0.2.1/24", "dev", "switch")
        for host in HOSTS:
            run("ip", "netns", "add", host)
            pair = ("type", "veth", "peer", "name", "eth0", "netns", host)
            run("ip", "link", "add", host, "up", "master", "switch", *pair)
            run("ip", "-n", host, "address", "add", f"{address(host)}/24", "dev", "eth0")
            for link in ("eth0", "lo"):
                run("ip", "-n", host, "link", "set", link, "up")

    def write_configurations(self):
        metadata = f"metadata = {json.dumps([f'{address(fsd)}:7420' for fsd in FSDS])}\n"
        (self.folder / "cluster.toml").write_text(
            f"cluster = 'chaos'\nkey_file = 'admin.key'\n{metadata}"
        )
        run(self.binary, "key", "init", "--dir", self.folder)
        nodes = "".join(
            f"[[node]]\nid = {number}\nname = '{fsd}'\naddress = '{address(fsd)}:7420'\n"
            for number, fsd in enumerate(FSDS, 1)
        )
        for host in HOSTS:
            (self.folder / host).mkdir()
            text = f"cluster = 'chaos'\nname = '{host}'\nkey_file = '../node.key'\n"
            if host in FSDS:
                text += f"data_dir = 'data'\nlog_size = '1MiB'\n{nodes}"
            else:
                text += f"listen = '{address(host)}:4420'\nmanage = '{address(host)}:7520'\n"
                text += f"{metadata}[[drive]]\nname = 'd0'\npath = 'd0.img'\nsize = '1GiB'\n"
            (self.folder / host / "node.toml").write_text(text)

    def mount_point(self, mount):
        return self.folder / mount / "fw"

    def start(self, host):
        if host in MOUNTS:
            self.mount_point(host).mkdir()
            cluster_file = self.folder / "cluster.toml"
            arguments = ["mount", "--foreground", self.mount_point(host), "--cluster", cluster_file]
        else:
            daemon = "fsd" if host in FSDS else "targetd"
            arguments = [daemon, "--config", self.folder / host / "node.toml"]
        with (self.folder / host / "log").open("a") as log:
            command = [*inside(host), self.binary, *arguments]
            self.processes[host] = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self, host):
        process = self.processes.pop(host)
        process.kill()
        process.wait()

    def check_alive(self):
        for host, process in self.processes.items():
            assert process.poll() is None, f"{host} has ended with {process.returncode}"

    def command(self, *arguments):
        options = ("--cluster", self.folder / "cluster.toml", "--timeout", "60s")
        return run(self.binary, *options, *arguments)

    def status(self):
        return json.loads(self.command("status", "--json"))

    def is_up(self):
        self.check_alive()
        states = [node["state"] for node in self.status()["nodes"]]
        return states == ["up"] * len(FSDS + TARGETS)

    def leader(self):
        return next(node["name"] for node in self.status()["nodes"] if node["leader"])

    def cut(self, host, others):
        """Drops all that `others` send to `host`, and so in effect all between them."""
        sources = ", ".join(address(other) for other in others if other != host)
        chain = f"type filter hook input priority 0; ip saddr {{ {sources} }} drop;"
        run(
            *inside(host), "nft", "-f", "-", text=f"table ip chaos {{\nchain in {{ {chain} }}\n}}\n"
        )

    def heal(self, host):
        run(*inside(host), "nft", "delete", "table", "ip", "chaos")

    def usage(self):
        """For each process, its anonymous memory in MiB and its descriptors."""
        found = {}
        for host, process in self.processes.items():
            status = Path(f"/proc/{process.pid}/status").read_text()
            kibibytes = int(status.split("RssAnon:")[1].split()[0])
            found[host] = (kibibytes / 1024, len(list(Path(f"/proc/{process.pid}/fd").iterdir())))
        return found

    def stop(self):
        for host in list(self.processes):
            self.kill(host)
        for mount in MOUNTS:
            subprocess.run(["umount", "--lazy", self.mount_point(mount)], check=False)
