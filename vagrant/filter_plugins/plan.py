"""Lays a sound inventory beside what the hosts have now: what to write on each, or why not to."""

import hashlib
import io
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

Values = dict[str, Any]

ETC = "/etc/flashweave"
DATA_DIR = "/var/lib/flashweave/fsd"
HEADER = "# Ansible writes this file. Change the inventory instead.\n"


def flashweave_plan(inventory: Values, hostvars: Mapping[str, Any], base: str) -> Values:
    """The inventory, with each host's files, and `problems`. Relative paths start from `base`.

    A host that `--limit` leaves out has no probe, and gets no files.
    """
    hosts = inventory["hosts"]
    probes = {
        name: hostvars[name]["preflight_probe"]
        for name in hosts
        if "preflight_probe" in hostvars[name]
    }
    package, secrets = (
        Path(base, Path(it).expanduser())
        for it in (
            inventory["package"],
            inventory["secrets_dir"] or f"secrets/{inventory['cluster']}",
        )
    )
    try:
        control = read_control(package)
    except (OSError, ValueError, KeyError, tarfile.TarError) as error:
        return {"problems": [f"flashweave_package {package} is not Flashweave's .deb: {error}"]}
    held = {
        it.name: hashlib.sha256(it.read_bytes().strip()).hexdigest() for it in secrets.glob("*.key")
    }
    digest = held.get("node.key")

    nodes = [name for name in hosts if daemons(hosts[name])]
    probed_fsd = [name for name in inventory["fsd"] if name in probes]
    plan: Values = dict(inventory) | {
        "package": str(package),
        "version": control["Version"],
        "secrets_dir": str(secrets),
        "has_keys": bool(digest),
        # The keys are made on this host, or recovered from it.
        "keeper": min(probed_fsd, key=lambda it: not probes[it]["node_key"], default=None),
        # If some metadata nodes were not seen, the safe guess is that they have a cluster.
        "is_founded": probed_fsd != inventory["fsd"]
        or any(probes[name]["has_metadata"] for name in probed_fsd),
        "nodes": [name for name in nodes if name in probes],
        "key_files": key_files(inventory),
        # With no tenants listed there is none, and the cluster keeps the policies that it has.
        "policy": policy(inventory) and HEADER + policy(inventory),
        "has_token": (secrets / "metrics.token").exists(),
        # The token for metrics is made on this host, or recovered from it.
        "token_keeper": min(probes, key=lambda it: not probes[it]["has_token"], default=None),
        "scrape_targets": scrape_targets(inventory),
    }
    plan["hosts"] = {name: plan_host(plan, hosts[name], probes[name]) for name in probes}
    problems = [*check_founding(plan, probes), *check_keys(plan, probes, digest)]
    problems += check_held_keys(plan, probes, held)
    for name, probe in probes.items():
        faults = [*probe["problems"], *check_changes(plan, plan["hosts"][name], probe)]
        if probe["architecture"] != control["Architecture"]:
            faults.append(f"the package is for {control['Architecture']}, and this host is not")
        problems += [f"{name}: {fault}" for fault in faults]
    return plan | {"problems": problems}


def read_control(package: Path) -> dict[str, str]:
    """The control host need not have dpkg. This is the second member of an `ar` archive."""
    with package.open("rb") as file:
        if file.read(21) != b"!<arch>\ndebian-binary":
            raise ValueError("it is no Debian package")
        file.seek(72)
        member = io.BytesIO(file.read(int(file.read(60)[48:58])))
    with tarfile.open(fileobj=member) as archive:
        text = (archive.extractfile("./control") or io.BytesIO()).read().decode()
    control = dict(re.findall(r"^(\S+): (.*)", text, re.MULTILINE))
    if control["Package"] != "flashweave":
        raise ValueError(f"it is the package {control['Package']}")
    return control


def check_founding(plan: Values, probes: Values) -> Iterable[str]:
    # Nodes that run, and have no metadata, are still waiting for each other since a first run.
    if plan["is_founded"] or all("flashweave-fsd" in probes[it]["running"] for it in plan["fsd"]):
        return
    if used := [name for name, probe in probes.items() if probe["has_labels"]]:
        yield (
            f"the drives of {', '.join(used)} belong to a cluster, but no fsd node has its "
            "metadata, and a new cluster could not use them: restore a backup, or wipe the drives"
        )


def check_keys(plan: Values, probes: Values, digest: str | None) -> Iterable[str]:
    source, keeper = plan["secrets_dir"], plan["keeper"]
    if not digest and keeper and probes[keeper]["node_key"]:
        source, digest = keeper, probes[keeper]["node_key"]
    if not digest and (plan["is_founded"] or any(it["node_key"] for it in probes.values())):
        yield (
            f"{source} has no node.key, and a cluster may exist: bring the folder back, "
            "or run without --limit, to recover it from an fsd node"
        )
        return
    for name, probe in probes.items():
        if probe["node_key"] not in (None, digest):
            yield f"{name}: its node.key differs from that of {source}. Is it another cluster's?"
    if not keeper:
        for key in sorted({key for host in plan["hosts"].values() for key in host["mount_keys"]}):
            if not Path(source, key).exists():
                yield f"{source} has no {key} yet: include a host of flashweave_fsd in --limit"


def check_held_keys(plan: Values, probes: Values, held: Mapping[str, str]) -> Iterable[str]:
    """A folder that is out of date would put a revoked key in the place of one that works."""
    folder = plan["secrets_dir"]
    if "node.key" in held and "admin.key" not in held:
        yield f"{folder} has no admin.key: copy it from {ETC} on a node, or run `key init` there"
    for name in sorted(held.keys() - {"node.key"}):
        kept = {probes[it]["key_digests"].get(name) for it in plan["fsd"] if it in probes} - {None}
        if kept and held[name] not in kept:
            yield (
                f"{name} in {folder} differs from that of the fsd nodes. If theirs is the newer, "
                "move the folder away, and the next run recovers all keys from them"
            )


def check_changes(plan: Values, host: Values, probe: Values) -> Iterable[str]:
    """What a node that has run, or a mount that runs, cannot follow."""
    fsd, target = probe["fsd"], probe["targetd"]
    fixed = [
        (what, old[key], new)
        for old in (fsd, target)
        if old
        for what, key, new in (
            ("flashweave_cluster", "cluster", plan["cluster"]),
            ("its name", "name", host["name"]),
        )
    ]
    if fsd and host["fsd_id"]:
        fixed.append(("flashweave_fsd_id", fsd["id"], host["fsd_id"]))
    if target and host["drives"]:
        fixed.append(("its failure domain", target["failure_domain"], host["failure_domain"]))
    for what, old, new in dict.fromkeys(fixed):
        if old != new:
            yield f"{what} is {old}, and cannot change to {new}"
    if host["fsd_id"] and probe["has_metadata"] and fsd and fsd["data_dir"] != DATA_DIR:
        yield f"its metadata is in {fsd['data_dir']}: stop fsd, and move that to {DATA_DIR}"
    if "clients" in host["groups"]:
        for path, line in probe["mounted"].items():
            if line not in host["fstab"]:
                yield f"{path} is mounted, and its line in fstab would change: unmount it first"


def plan_host(plan: Values, host: Values, probe: Values) -> Values:
    mounts = [it | {"key": key_file(it["tenant"], it["read_only"])} for it in host["mounts"]]
    keys = sorted({mount["key"] for mount in mounts})
    targets = [plan["hosts"][name] for name in plan["targets"]]
    files = {"cluster.toml": cluster_file(plan, host, "admin.key")}
    if "fsd" in host["groups"]:
        join = probe["fsd"]["join"] if probe["fsd"] else plan["is_founded"]
        files["fsd.toml"] = fsd_file(plan, host, join)
    if "targets" in host["groups"]:
        files["targetd.toml"] = target_file(plan, host)
    return dict(host) | {
        "daemons": daemons(host),
        "files": files,
        "mount_keys": keys,
        "stale_keys": [
            key for key in probe["tenant_keys"] if key not in keys and not host["fsd_id"]
        ],
        "cluster_files": {it[:-3] + "toml": cluster_file(plan, host, it) for it in keys},
        "fstab": [fstab_line(host, mount) for mount in mounts],
        "units_to_mount": [
            mount_unit(it["path"]) for it in mounts if it["path"] not in probe["mounted"]
        ],
        "needs_rdma": any(target["rdma_address"] for target in targets),
        "is_set_up": bool(probe["installed"])
        and all(probe[unit.removeprefix("flashweave-")] for unit in daemons(host)),
        "is_running": set(daemons(host)) <= set(probe["running"]),
        **{key: probe[key] for key in ("installed", "foreign_prometheus", "has_grafana")},
    }


def daemons(host: Values) -> list[str]:
    units = {"fsd": "flashweave-fsd", "targets": "flashweave-targetd"}
    return [unit for group, unit in units.items() if group in host["groups"]]


def key_file(tenant: str, read_only: bool) -> str:
    return f"{tenant}.{'ro' if read_only else 'rw'}.key"


def key_files(inventory: Values) -> list[str]:
    wanted = [(tenant, False) for tenant in inventory["tenants"] if tenant != "upkeep"]
    for host in inventory["hosts"].values():
        wanted += [(mount["tenant"], mount["read_only"]) for mount in host["mounts"]]
    return list(dict.fromkeys(key_file(*it) for it in wanted))


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def table(values: Values, heading: str = "") -> str:
    """JSON writes texts, numbers, flags and lists of them as TOML does."""
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in values.items()
        if value not in (None, [])
    ]
    return (f"\n{heading}\n" if heading else HEADER) + "".join(lines)


def fsd_nodes(plan: Values) -> list[Values]:
    """By id, so that reordering the inventory restarts nothing."""
    hosts = sorted((plan["hosts"][name] for name in plan["fsd"]), key=lambda it: it["fsd_id"])
    return [
        {"id": it["fsd_id"], "name": it["name"], "address": endpoint(it["address"], 7420)}
        for it in hosts
    ]


def cluster_file(plan: Values, host: Values, key: str) -> str:
    return table(
        {
            "cluster": plan["cluster"],
            "metadata": [node["address"] for node in fsd_nodes(plan)],
            "key_file": f"{ETC}/{key}",
            "transport": host["transport"],
            "rdma_traffic_class": host["rdma_traffic_class"],
        }
    )


def fsd_file(plan: Values, host: Values, join: bool) -> str:
    own = {
        "cluster": plan["cluster"],
        "name": host["name"],
        "data_dir": DATA_DIR,
        "metrics": endpoint(host["address"], 9420),
        "default_copies": plan["copies"],
        "join": join,
    }
    return table(own) + "".join(table(node, "[[node]]") for node in fsd_nodes(plan))


def target_file(plan: Values, host: Values) -> str:
    own = {
        "cluster": plan["cluster"],
        "name": host["name"],
        "failure_domain": host["failure_domain"],
        "metadata": [node["address"] for node in fsd_nodes(plan)],
        "listen": endpoint(host["address"], 4420),
        "listen_rdma": [endpoint(address, 4420) for address in host["rdma_address"]],
        "manage": endpoint(host["address"], 7520),
        "metrics": endpoint(host["address"], 9421),
    }
    tuning = ("engine", "reactors", "cores", "spin", "buffer_memory", "network_bandwidth")
    text = table(own | {key: host[key] for key in tuning})
    if host["engine"] == "spdk":
        spdk = {
            "program": host["spdk_program"],
            "state_dir": "/var/lib/flashweave/targetd/spdk",
            "memory": f"{host['spdk_memory_mib']}MiB",
            "huge_pages": host["spdk_huge_pages"],
        }
        if host["spdk_unsafe_pci_drives"]:
            spdk["unsafe_pci_drives"] = True
        text += table(spdk, "[spdk]")
    return text + "".join(table(drive, "[[drive]]") for drive in host["drives"])


def policy(inventory: Values) -> str:
    tenants = inventory["tenants"].items()
    return "".join(table(policy, f'[tenant."{tenant}"]') for tenant, policy in tenants)


def fstab_line(host: Values, mount: Values) -> str:
    options = [
        "ro" if mount["read_only"] else "rw",
        "nosuid,nodev,_netdev,nofail,wait=10m",
        "metrics=" + endpoint(host["address"], mount["metrics_port"]),
        *([f"metadata_cache={mount['metadata_cache']}"] if mount["metadata_cache"] else []),
        "x-systemd.mount-timeout=11min",
        # Also where there are no daemons, so that the line stays as it is if the host gets them.
        "x-systemd.after=flashweave-fsd.service,x-systemd.after=flashweave-targetd.service",
    ]
    path = mount["path"].replace("\\", r"\134").replace(" ", r"\040")
    return f"{ETC}/{mount['key'][:-3]}toml {path} flashweave {','.join(options)} 0 0"


def mount_unit(path: str) -> str:
    """As `systemd-escape --path --suffix=mount` names it."""
    escaped = re.sub(rb"^\.|[^\w:./]", lambda it: rb"\x%02x" % it[0][0], path[1:].encode())
    return escaped.decode().replace("/", "-") + ".mount"


def scrape_targets(inventory: Values) -> list[str]:
    ports = {"fsd": 9420, "targets": 9421}
    return [
        endpoint(host["address"], port)
        for host in inventory["hosts"].values()
        for port in [ports[group] for group in host["groups"] if group in ports]
        + [mount["metrics_port"] for mount in host["mounts"]]
    ]


def flashweave_absent_nodes(plan: Values, status: str) -> list[str]:
    """The daemons of the plan that `flashweave status --json` does not show."""
    shown = {(node["role"], node["name"]) for node in json.loads(status)["nodes"]}
    return [
        f"{role} {name}"
        for role, group in (("fsd", "fsd"), ("target", "targets"))
        for name in plan[group]
        if name in plan["hosts"] and (role, name) not in shown
    ]


def flashweave_is_too_old(result: Values) -> bool:
    """Whether `ok-to-stop` or `maintenance` has failed as unknown to the cluster or the program."""
    is_unknown = result["rc"] == 2 and "unrecognized subcommand" in result["stderr"]
    return bool(result["rc"] == 3 or is_unknown)


def flashweave_unit_word(text: str) -> str:
    """Quotes a path for a systemd unit."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%") + '"'


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        ours = (
            flashweave_plan,
            flashweave_absent_nodes,
            flashweave_is_too_old,
            flashweave_unit_word,
        )
        return {function.__name__: function for function in ours}
