#!/usr/bin/env python3
"""Takes out each rule of docs/internals/safety.md in turn, and checks that a test then fails.

It edits the source in place and puts it back, so run it on a checkout that nothing else is using.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SHARD = "raft-meta/src/machine/shard"


class Break(NamedTuple):
    rule: int
    what: str
    path: str
    old: str
    new: str


BREAKS = [
    Break(
        1, "no Flush", "client/src/data/write/commit.rs", "self.flush(writer, cached()).await?;", ""
    ),
    Break(
        1,
        "a writer reconnects",
        "crates/segment/src/writer.rs",
        "PATIENCE, false)",
        "PATIENCE, true)",
    ),
    Break(
        2,
        "Flush leaves the map",
        "targetd/src/drive/port.rs",
        "changes.blocks.chunks(MAP_WRITE_DEPTH)",
        "changes.blocks[..0].chunks(1)",
    ),
    Break(
        3,
        "an allocation unit is not zeroed",
        "targetd/src/drive/port.rs",
        "units.len() as u64 * ALLOCATION_UNIT_BYTES",
        "0",
    ),
    Break(
        4,
        "a late removal",
        "raft-meta/src/machine/shard/batch.rs",
        "check_held(change, remove.at.base)?;",
        "",
    ),
    Break(
        4,
        "a commit needs no lease",
        f"{SHARD}/segments.rs",
        "segment.writer == Some(writer) && segment.epoch == epoch",
        "segment.epoch > 0",
    ),
    Break(
        4,
        "repair does not flush",
        "fsd/src/shard/healing/mover/mod.rs",
        ".flush(map, &drives)",
        ".flush(map, &BTreeSet::new())",
    ),
    Break(
        4,
        "a swap ignores the version",
        f"{SHARD}/repair.rs",
        "segment.version == version",
        "segment.version >= version",
    ),
    Break(
        5,
        "a silent writer keeps its segment",
        "fsd/src/group/leases.rs",
        "Self::Writer(_) => WRITER_LEASE",
        "Self::Writer(_) => WRITER_LEASE * 9999",
    ),
    Break(
        6,
        "garbage waits for no fence",
        f"{SHARD}/segments.rs",
        "part(kept, touched), segment.unconfirmed",
        "part(kept, touched), None",
    ),
    Break(
        6,
        "garbage is free at once",
        f"{SHARD}/segments.rs",
        "discard(change, part(kept, touched), segment.unconfirmed)",
        "free(change, part(kept, touched))",
    ),
    Break(
        7,
        "a writer that has ended stays admitted",
        f"{SHARD}/writers.rs",
        "(!confirmed).then_some(Admission { revoked: true, owner: writer.owner })",
        "Some(Admission { revoked: false, owner: writer.owner })",
    ),
    Break(
        8,
        "an older allow-list is taken",
        "targetd/src/manage.rs",
        "version < seen(&catalog)",
        "false",
    ),
    Break(
        8,
        "a late admission undoes a fence",
        "targetd/src/newcomers.rs",
        "version <= self.listed",
        "false",
    ),
    Break(
        8,
        "a fence by an amendment is not stored",
        "targetd/src/manage.rs",
        "if !amend.removed.is_empty() {\n            self.save_version",
        "if false {\n            self.save_version",
    ),
    Break(
        9,
        "a repeated change is applied again",
        "raft-meta/src/machine/session.rs",
        "= remembered(change, origin)?",
        "= None",
    ),
    Break(
        10,
        "grants exceed the drive",
        "raft-meta/src/machine/registry/mod.rs",
        "wanted.units.min(drive.spare_units())",
        "wanted.units",
    ),
    Break(
        11,
        "a cancelled read's slot is used again",
        "crates/fabric/src/host/table.rs",
        "self.slots[cid].abandoned = true;",
        "self.slots.remove(cid);",
    ),
]


def failing_tests(rule: int) -> list[str]:
    packages = ["-p", "flashweave-sim", "-p", "flashweave-raft-meta", "--lib", "--test", "sim"]
    command = ["cargo", "test", "--no-fail-fast", *packages, "--", f"rule_{rule}_"]
    env = os.environ | {"FLASHWEAVE_TEST_ALL_SEEDS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if "test result" not in done.stdout:
        sys.exit(f"the tests did not run:\n{done.stderr}")
    return re.findall(r"^test (\S+) \.\.\. FAILED", done.stdout, re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", type=int, nargs="*", help="only these")
    rules, unnoticed = parser.parse_args().rules, 0
    for rule, what, name, old, new in (it for it in BREAKS if not rules or it.rule in rules):
        path = ROOT / name
        source = path.read_text()
        if source.count(old) != 1:
            sys.exit(f"{name} must have {old!r} just once")
        try:
            path.write_text(source.replace(old, new))
            failed = failing_tests(rule)
        finally:
            path.write_text(source)
        print(f"rule {rule}, {what}: {', '.join(failed) or 'NO TEST FAILS'}", flush=True)
        unnoticed += not failed
    sys.exit(1 if unnoticed else 0)


if __name__ == "__main__":
    main()
