"""Paths in the cluster, as people write them."""

import os
from collections.abc import Iterable
from typing import TypeAlias

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def absolute(path: Path) -> str:
    """`a/b`, `/a/b`, `fw:/a/b` and `fw://a/b` are all `/a/b`."""
    text = os.fsdecode(path)
    if text.startswith("fw:/"):
        text = text[3:]
    elif not text:
        raise ValueError("the path is empty; the cluster's root is '/'")
    return "/" + text.lstrip("/")


def normal(path: Path) -> str:
    """Absolute, and with no slash or dot too many."""
    return "/" + "/".join(name for name in absolute(path).split("/") if name not in ("", "."))


def all_absolute(paths: Iterable[Path]) -> list[str]:
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError(f"a list of paths is needed, and {paths!r} is a single one")
    return [absolute(path) for path in paths]


def join(directory: str, name: str) -> str:
    return f"{directory.rstrip('/')}/{name}"


def split(path: str) -> tuple[str, str]:
    """The directory and the name of an absolute path."""
    directory, _, name = path.rstrip("/").rpartition("/")
    return directory or "/", name
