"""`fw://` for fsspec, and so for pandas, PyArrow, Dask and Hugging Face's `datasets`."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.utils import stringify_path

from ._client import Client, shared
from ._entries import mode_of
from ._file import File, open_binary
from ._paths import absolute, join, split

__all__ = ["FlashweaveFileSystem"]

T = TypeVar("T")


class FlashweaveFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Its options are those of `flashweave.connect`: `cluster`, `timeout` and `transport`.

    As with an object store, writing a file creates the directories above it.
    """

    protocol = "fw"
    root_marker = "/"
    # Connections are shared anyway, and a cached instance would outlive a change of cluster.
    cachable = False

    def __init__(self, cluster: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self.client: Client = shared(cluster, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.client,)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(it) for it in path]
        return absolute(stringify_path(path) or "/").rstrip("/") or "/"

    @classmethod
    def _parent(cls, path: Any) -> str:
        return split(cls._strip_protocol(path))[0]

    def info(self, path: Any, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        return self._describe(path, self.client.stat(path, follow_symlinks=False))

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            entries = list(self.client.scandir(path))
        except NotADirectoryError:
            info = self.info(path)
            return [info if detail else path]
        if not detail:
            return [entry.path for entry in entries]
        return [self._describe(it.path, it.stat(follow_symlinks=False)) for it in entries]

    def _describe(self, path: str, found: os.stat_result) -> dict[str, Any]:
        is_link = stat.S_ISLNK(found.st_mode)
        if is_link and self.client.exists(path):
            found = self.client.stat(path)
        kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}
        return {
            "name": path,
            "size": found.st_size,
            "type": kinds.get(stat.S_IFMT(found.st_mode), "other"),
            "islink": is_link,
            "mtime": found.st_mtime,
            "mode": found.st_mode,
            "uid": found.st_uid,
            "gid": found.st_gid,
            "ino": found.st_ino,
        }

    # The base class takes an outage for a missing file, or for an empty directory.

    def exists(self, path: Any, **_: Any) -> bool:
        return self.client.exists(self._strip_protocol(path))

    def lexists(self, path: Any, **_: Any) -> bool:
        return mode_of(self.client._connection, self._strip_protocol(path), follow=False) != 0

    def isdir(self, path: Any) -> bool:
        return self.client.isdir(self._strip_protocol(path))

    def isfile(self, path: Any) -> bool:
        return self.client.isfile(self._strip_protocol(path))

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        **options: Any,
    ) -> Any:
        """Like `os.walk`, it does not go through symlinks below `path`."""
        detail = options.pop("detail", False)
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        top = super().walk(path, 1, on_error=on_error or _raise_unless_missing, detail=True)
        for root, found, files in top:
            directories = found if detail else list(found)
            level = (root, directories, files if detail else list(files))
            if topdown:
                yield level
            for name in directories if maxdepth != 1 else ():
                if not found[name]["islink"]:
                    depth = maxdepth and maxdepth - 1
                    yield from self.walk(join(root, name), depth, topdown, on_error, detail=detail)
            if not topdown:
                yield level

    def modified(self, path: Any) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def mkdir(self, path: Any, create_parents: bool = True, **_: Any) -> None:
        create = self.client.makedirs if create_parents else self.client.mkdir
        create(self._strip_protocol(path))

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        self.client.makedirs(self._strip_protocol(path), exist_ok=exist_ok)

    def rmdir(self, path: Any) -> None:
        self.client.rmdir(self._strip_protocol(path))

    def rm_file(self, path: Any) -> None:
        try:
            self.client.remove(self._strip_protocol(path))
        except IsADirectoryError:
            self.rmdir(path)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if maxdepth is not None:
            super().rm(path, recursive, maxdepth)
            return
        paths = [self._strip_protocol(it) for it in (path if isinstance(path, list) else [path])]
        # A name with brackets in it is that name, if there is such a file.
        found = {
            hit for it in paths for hit in ([it] if self.lexists(it) else self.glob(it) or [it])
        }
        for it in sorted(found, reverse=True):
            try:
                self.client.remove(it)
            except IsADirectoryError:
                (self.client.rmtree if recursive else self.client.rmdir)(it)

    def touch(self, path: Any, truncate: bool = True, **options: Any) -> None:
        if truncate:
            super().touch(path, **options)
        else:
            self._with_parents(path, self.client.touch)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        """One file or directory is renamed, in one step."""
        is_one = not isinstance(path1, list) and not isinstance(path2, list)
        if not is_one or maxdepth is not None or not self.lexists(path1):
            super().mv(path1, path2, recursive, maxdepth, **options)
            return
        old, new = self._strip_protocol(path1), self._strip_protocol(path2)
        if old != new:
            if stringify_path(path2).endswith("/") or self.isdir(new):
                new = join(new, split(old)[1])
            self._with_parents(new, lambda new: self.client.rename(old, new))

    def cp_file(self, path1: Any, path2: Any, **_: Any) -> None:
        if self.isdir(path1):
            self.makedirs(path2, exist_ok=True)
            return
        with self._open(path1) as source, self._whole(path2) as copy:
            shutil.copyfileobj(source, copy, self.blocksize)

    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **_: Any,
    ) -> None:
        """The file appears whole or not at all."""
        if os.path.isdir(lpath):  # noqa: PTH112
            self.makedirs(rpath, exist_ok=True)
            return
        if mode == "create" and self.exists(rpath):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), rpath)
        with open(lpath, "rb") as source, self._whole(rpath) as copy:  # noqa: PTH123
            callback.set_size(os.fstat(source.fileno()).st_size)
            while data := source.read(self.blocksize):
                callback.relative_update(copy.write(data))

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **_: Any) -> None:
        if mode == "create" or self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb") as file:
                file.write(value)
        else:
            self._with_parents(path, lambda path: self.client.write(path, value))

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        if start is None and end is None:
            return self.client.read(self._strip_protocol(path))
        with self._open(path) as file:
            wanted = range(file.size)[start:end]
            file.seek(wanted.start)
            return file.read(len(wanted))

    def _open(self, path: Any, mode: str = "rb", autocommit: bool = True, **_: Any) -> File:
        if "r" in mode:
            return open_binary(self.client, self._strip_protocol(path), mode, atomic=False)
        if autocommit:
            return self._with_parents(path, lambda it: open_binary(self.client, it, mode, False))
        if "w" not in mode:
            raise NotImplementedError(f"a transaction cannot open a file in the mode {mode!r}")
        return _Deferred(self._whole(path))

    def _whole(self, path: Any) -> File:
        return self._with_parents(path, lambda it: self.client.open(it, "wb", atomic=True))

    def _with_parents(self, path: Any, create: Callable[[str], T]) -> T:
        path = self._strip_protocol(path)
        try:
            return create(path)
        except FileNotFoundError:
            self.makedirs(self._parent(path), exist_ok=True)
            return create(path)


class _Deferred(File):
    """A transaction's file, which takes its name when that is committed."""

    _is_atomic = True

    def __init__(self, file: File) -> None:
        super().__init__(file._client, file.name, file.mode, file._native)
        self._file = file
        self.commit, self.discard = file.close, file.discard  # type: ignore[method-assign]

    def _end(self, keep: bool) -> None:
        if keep and not self._file.closed:
            self._file.flush()


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
