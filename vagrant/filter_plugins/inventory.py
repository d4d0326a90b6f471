"""Reads the inventory into plain values with their defaults, and lists what is wrong with it."""

import difflib
import ipaddress
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Values = dict[str, Any]
Reader = Callable[[Any], Any]

PREFIX = "flashweave_"
GROUPS = ("fsd", "targets", "clients", "monitoring")
FIRST_MOUNT_PORT = 9422
# The units cannot see into these.
HIDDEN = ("/home/", "/root/", "/tmp/", "/var/tmp/")
REQUIRED = object()


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"YAML has read {value!r}, where text is needed: put it in quotes")
    if not str(value) or not str(value).isprintable() or "{" in str(value):
        raise ValueError(f"{value!r} is empty, or has a control character or a brace")
    return str(value)


def matching(pattern: str, what: str) -> Reader:
    def read(value: Any) -> str:
        if not re.fullmatch(pattern, text(value), re.ASCII):
            raise ValueError(f"{value!r} is not {what}")
        return str(value)

    return read


def one_of(*words: str) -> Reader:
    return matching("|".join(words), "one of " + ", ".join(words))


def number(least: int, most: int) -> Reader:
    def read(value: Any) -> int:
        if not str(value).isdecimal() or not least <= int(value) <= most:
            raise ValueError(f"{value!r} is not a whole number from {least} to {most}")
        return int(value)

    return read


def flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "yes", "false", "no"):
        raise ValueError(f"{value!r} is neither true nor false")
    return str(value).lower() in ("true", "yes")


def amount(value: Any) -> int | str:
    """A size, rate, count or time. Flashweave itself judges it, in `flashweave_validate`."""
    return int(value) if text(value).isdecimal() else text(value)


def address(value: Any) -> str:
    parsed = ipaddress.ip_address(text(value))
    if parsed.is_unspecified or parsed.is_multicast:
        raise ValueError(f"others cannot connect to {value}")
    return str(parsed)


def path(value: Any) -> str:
    parts = [part for part in text(value).split("/") if part not in ("", ".")]
    if not text(value).startswith("/") or not parts or ".." in parts:
        raise ValueError(f"{value!r} is not a full path below /")
    return "/" + "/".join(parts)


def unit_path(value: Any) -> str:
    if path(value).startswith(HIDDEN):
        raise ValueError(f"the target's unit hides {', '.join(HIDDEN)}, and so {value}")
    if "$" in value:
        raise ValueError(f"Ansible would expand the $ in {value}")
    return path(value)


def pci(value: Any) -> str:
    typed = matching(r"(?i)([\da-f]{4,5}:)?[\da-f]{2}:[01][\da-f]\.[0-7]", "a PCI address")(value)
    return ("0000:" if typed.count(":") == 1 else "") + str(typed).lower()


def list_of(read: Reader) -> Reader:
    return lambda value: [read(it) for it in (value if isinstance(value, list) else [value])]


def mapping(value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{value!r} is not a mapping of keys to values")
    return value


def record(fields: Mapping[str, tuple[Reader, Any]], prefix: str = "") -> Reader:
    """Reads a mapping by a table of readers and defaults. Its error names every wrong key."""

    def read(value: Any) -> Values:
        known = [prefix + key for key in fields]
        faults = [
            f"{key} is unknown{suggest(key, known)}" for key in mapping(value) if key not in known
        ]
        values = {}
        for key, (reader, default) in fields.items():
            given = value.get(prefix + key)
            try:
                if given is None and default is REQUIRED:
                    raise ValueError("it must be set")
                # Null is how a host takes back its group's variable. Elsewhere it is a slip.
                if given is None and key in value and not prefix:
                    raise ValueError("it has no value")
                values[key] = default if given is None else reader(given)
            except ValueError as error:
                faults += [f"{prefix}{key}: {fault}" for fault in error.args]
        if faults:
            raise ValueError(*faults)
        return values

    return read


def suggest(word: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def tenants(value: Any) -> Values:
    given = {name(tenant): policy or {} for tenant, policy in mapping(value).items()}
    return dict(record(dict.fromkeys(given, (record(POLICY), REQUIRED)))(given))


name = matching(
    r"[^\W_][\w.-]{0,62}",
    "a name: use up to 63 letters, digits, '.', '_' and '-', with a letter or digit first",
)

SCHEDULER_KEYS = ("min_bandwidth", "latency_target", "burst", "weight")
CAP_KEYS = ("max_bandwidth", "max_iops", "max_metadata_ops", "capacity", "max_files")
POLICY = dict.fromkeys(SCHEDULER_KEYS + CAP_KEYS, (amount, None))

DRIVE: Values = {
    "name": (name, REQUIRED),
    "path": (unit_path, None),
    "pci": (pci, None),
    "pool": (name, "default"),
    "size": (amount, None),
    "bandwidth": (amount, None),
}
MOUNT: Values = {
    "path": (path, REQUIRED),
    "tenant": (name, "default"),
    "read_only": (flag, False),
    "metadata_cache": (matching(r"\d+(\.\d+)?[KMGT]i?B?", "a size such as 1GiB"), None),
    "metrics_port": (number(FIRST_MOUNT_PORT, 65535), None),
}
# These are the same on every host.
CLUSTER: Values = {
    "cluster": (name, REQUIRED),
    "package": (text, REQUIRED),
    "secrets_dir": (text, None),
    "copies": (number(1, 3), 2),
    "min_copies": (number(1, 3), None),
    "tenants": (tenants, {}),
    "health_timeout": (matching(r"[1-9]\d*[smh]", "a time such as 90s or 10m"), "10m"),
    "accept_outage": (flag, False),
}
HOST: Values = {
    "address": (address, None),
    "transport": (one_of("auto", "rdma", "tcp"), "auto"),
    "rdma_traffic_class": (number(0, 255), None),
    "log": (one_of("error", "warn", "info", "debug", "trace"), None),
    "log_format": (one_of("text", "json"), "text"),
    "fsd_id": (number(1, 2**31), None),
    "drives": (list_of(record(DRIVE)), []),
    "failure_domain": (name, None),
    "rdma_address": (list_of(address), []),
    "network_bandwidth": (amount, None),
    "engine": (one_of("native", "spdk"), "native"),
    "reactors": (number(1, 256), None),
    "cores": (list_of(number(0, 1023)), None),
    "spin": (text, None),
    "buffer_memory": (amount, None),
    "spdk_program": (unit_path, None),
    "spdk_memory_mib": (number(512, 2**20), 1024),
    "spdk_huge_pages": (flag, True),
    "spdk_unsafe_pci_drives": (flag, False),
    "mounts": (list_of(record(MOUNT)), []),
    "alertmanagers": (list_of(matching(r"[\w.:\[\]-]+:\d+", "a host:port")), []),
}


def flashweave_inventory(hostvars: Mapping[str, Any], groups: Mapping[str, list[str]]) -> Values:
    """The cluster's settings, each group's members, `hosts`, and `problems`.

    If there are problems, nothing else may be relied on.
    """
    members = {group: list(groups.get(PREFIX + group, [])) for group in GROUPS}
    names = list(dict.fromkeys(host for group in members.values() for host in group))
    known = [PREFIX + group for group in GROUPS]
    problems = [
        f"the group {group} is unknown{suggest(group, known)}"
        for group in groups
        if group not in known and difflib.get_close_matches(group, known, cutoff=0.9)
    ]
    if (count := len(members["fsd"])) not in (1, 3, *range(5, 17)):
        why = f": {count} bear no more failures than {count - 1}" if count in (2, 4) else ""
        problems.append(f"flashweave_fsd has {count} hosts, and needs 1, 3, or 5 to 16{why}")

    hosts, faults = {}, defaultdict(list)
    for host in names:
        try:
            hosts[host] = read_host(host, hostvars[host], [g for g in GROUPS if host in members[g]])
        except ValueError as error:
            for fault in error.args:
                faults[fault].append(host)
    problems += [f"{some(where)}: {fault}" for fault, where in faults.items()]
    if faults or not hosts:
        return {"problems": problems}

    cluster = {key: hosts[names[0]][key] for key in CLUSTER} | members
    for key in CLUSTER:
        if others := [host for host in names if hosts[host].pop(key) != cluster[key]]:
            problems.append(f"{PREFIX}{key} differs between {names[0]} and {some(others)}")
    cluster["hosts"] = hosts
    for check in (check_identities, check_pools, check_tenants):
        problems += check(cluster)
    return cluster | {"problems": problems}


def read_host(host: str, variables: Mapping[str, Any], groups: list[str]) -> Values:
    ours = {
        key: variables[key]
        for key in variables
        if difflib.get_close_matches(key.lower().split("_")[0], ["flashweave"], cutoff=0.85)
    }
    values: Values = record(CLUSTER | HOST, PREFIX)(ours) | {"name": host, "groups": groups}
    if "targets" not in groups:
        values |= {"drives": [], "rdma_address": [], "engine": "native"}
    if "clients" not in groups:
        values["mounts"] = []
    if "fsd" in groups or "targets" in groups:
        name(host)
    values["failure_domain"] = values["failure_domain"] or host
    for port, mount in enumerate(values["mounts"], FIRST_MOUNT_PORT):
        mount["metrics_port"] = mount["metrics_port"] or port
    if faults := list(check_host(values)):
        raise ValueError(*faults)
    return values


def check_host(host: Values) -> Iterable[str]:
    groups, drives = host["groups"], host["drives"]
    if not host["address"] and groups != ["monitoring"]:
        yield "flashweave_address must be set"
    if ("fsd" in groups) != bool(host["fsd_id"]):
        yield "flashweave_fsd_id is needed on the hosts of flashweave_fsd, and on no others"
    if "targets" in groups and not drives:
        yield "flashweave_drives must list at least one drive"
    for drive in drives:
        if bool(drive["path"]) == bool(drive["pci"]):
            yield f"drive {drive['name']} needs either path or pci"
        elif drive["pci"] and not (host["engine"] == "spdk" and host["spdk_huge_pages"]):
            yield f"drive {drive['name']} has a pci address, so it needs spdk with huge pages"
        elif drive["pci"] and not host["spdk_unsafe_pci_drives"]:
            yield (
                f"drive {drive['name']} has a pci address, and may show old data to the next "
                "owner: name it by path, or set flashweave_spdk_unsafe_pci_drives"
            )
        elif drive["size"] and (drive["path"] or "/dev/").startswith("/dev/"):
            yield f"drive {drive['name']} is a device, and size is only for files"
        elif host["engine"] == "spdk" and not (drive["path"] or "/dev/").startswith("/dev/"):
            yield f"drive {drive['name']} is a file, which the spdk engine would never sync"
    for kind, keys in ("drive", ("name", "path", "pci")), ("mount", ("path", "metrics_port")):
        for key in keys:
            for value in repeated(it[key] for it in host[kind + "s"]):
                yield f"two {kind}s have the {key} {value}"


def check_identities(cluster: Values) -> Iterable[str]:
    hosts = cluster["hosts"].values()
    for key in "address", "fsd_id":
        for value in repeated(host[key] for host in hosts):
            sharing = [host["name"] for host in hosts if host[key] == value]
            yield f"{some(sharing)} have the same {PREFIX}{key}, {value}"
    rdma = [it for host in hosts for it in host["rdma_address"]]
    for value in repeated(rdma):
        yield f"flashweave_rdma_address {value} is given twice"
    if any(host["transport"] == "rdma" for host in hosts):
        for target in cluster["targets"]:
            if not cluster["hosts"][target]["rdma_address"]:
                yield f"{target}: flashweave_transport rdma needs a flashweave_rdma_address"


def check_pools(cluster: Values) -> Iterable[str]:
    pools = defaultdict(set)
    for host in cluster["hosts"].values():
        for drive in host["drives"]:
            pools[drive["pool"]].add(host["failure_domain"])
    if "default" not in pools:
        yield "no drive of flashweave_targets is in the pool default, where a tenant's files go"
    for pool, domains in pools.items():
        if len(domains) < cluster["copies"]:
            yield (
                f"the pool {pool} lies only in the failure domain {some(sorted(domains))}, "
                f"and {cluster['copies']} copies need {cluster['copies']} domains"
            )


def check_tenants(cluster: Values) -> Iterable[str]:
    known = {"default", *cluster["tenants"]} - {"upkeep"}
    if len(known) > 64:
        yield "there can be at most 64 tenants, with default"
    for host in cluster["hosts"].values():
        for mount in host["mounts"]:
            if mount["tenant"] not in known:
                yield (
                    f"{host['name']}: {mount['path']} names the tenant {mount['tenant']}, which "
                    f"is not in flashweave_tenants{suggest(mount['tenant'], known)}"
                )
    if spdk := [host["name"] for host in cluster["hosts"].values() if host["engine"] == "spdk"]:
        for tenant, policy in cluster["tenants"].items():
            for key in POLICY if tenant == "upkeep" else SCHEDULER_KEYS:
                if policy[key] is not None and (key, policy[key]) != ("weight", 1):
                    yield f"tenant {tenant}: the spdk engine of {some(spdk)} cannot enforce {key}"
        for host in cluster["hosts"].values():
            for mount in filter(lambda it: it["read_only"], host["mounts"]):
                yield (
                    f"{host['name']}: {mount['path']} is read_only, and the spdk engine of "
                    f"{some(spdk)} cannot enforce a read-only key. Use the native engine, or drop "
                    "read_only if this host may have a key that writes"
                )


def repeated(values: Iterable[Any]) -> list[Any]:
    return [value for value, count in Counter(values).items() if count > 1 and value is not None]


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"flashweave_inventory": flashweave_inventory}
