"""Measuring two sides in one run, on a machine whose speed drifts.

The sides take turns, in alternating order, and the result is the median of the pairs' ratios.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

RELEASE = Path(__file__).resolve().parent.parent / "target/release"
# The variable names another build's folder, such as target/debug.
FLASHWEAVE = Path(os.environ.get("FLASHWEAVE_BENCH_BUILD", RELEASE)).resolve() / "flashweave"
INSIDE = "FLASHWEAVE_BENCH_NETNS"


@dataclass
class Pairs:
    """The measurements of one case. Higher is better."""

    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)

    def add(self, ours: float, theirs: float) -> None:
        self.ours.append(ours)
        self.theirs.append(theirs)

    def row(self, name: str, unit: str) -> str:
        """A row of a Markdown table: both medians, and the median and range of the ratios."""
        ratios = [a / b for a, b in zip(self.ours, self.theirs, strict=True)]
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        return (
            f"| {name} | {ours:,.0f} {unit} | {theirs:,.0f} {unit} "
            f"| **{statistics.median(ratios):.2f}** | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def header(peer: str, ours: str = "Flashweave") -> str:
    return f"| Case | {ours} | {peer} | Ratio | Range |\n|---|---|---|---|---|"


def print_table(peer: str, results: dict[tuple[str, str], Pairs], ours: str = "Flashweave") -> None:
    """`results` are by name and unit."""
    print(header(peer, ours))
    for (name, unit), pairs in results.items():
        print(pairs.row(name, unit))


def in_turn(number: int, ours: Callable[[], T], theirs: Callable[[], T]) -> tuple[T, T]:
    """Runs both sides. Which goes first depends on the pair's number."""
    if number % 2:
        second = theirs()
        return ours(), second
    return ours(), theirs()


def in_rotation(number: int, sides: Sequence[Callable[[], T]]) -> list[T]:
    """As `in_turn`, for any number of sides."""
    order = [(number + at) % len(sides) for at in range(len(sides))]
    results = {at: sides[at]() for at in order}
    return [results[at] for at in range(len(sides))]


def positive(text: str) -> int:
    """The type of an option that counts."""
    if (count := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return count


def run(*command: str | Path) -> str:
    """Runs a command, and returns its output. If it fails, so does the benchmark."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def enter_private_network() -> None:
    """Starts this program again in a network namespace of its own, where TCP does not pace."""
    if INSIDE not in os.environ:
        if os.geteuid():
            sys.exit("this benchmark needs root, for its network namespace")
        if not FLASHWEAVE.exists():
            sys.exit("build first: cargo build --release")
        command = ["unshare", "--net", "--mount", sys.executable, *sys.argv]
        os.execvpe("unshare", command, {**os.environ, INSIDE: "1"})
    run("ip", "link", "set", "lo", "up")
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
