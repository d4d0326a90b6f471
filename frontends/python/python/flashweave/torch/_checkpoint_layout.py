"""How a checkpoint of many files comes to appear whole, or not at all.

The ranks write to a hidden directory, beside the checkpoint's or, if that exists, inside it:

    .NAME.ID.partial/data-ID/__RANK_0.distcp
    .NAME.ID.partial/.metadata

One beside it is renamed. From one inside, `data-ID` is moved up, and then `.metadata` is swapped
with the old one. Either way one step publishes it, and no two saves share a file's name.
"""

import errno
import pickle
import re
import time
import uuid
from contextlib import suppress

from .._checkpoint_files import DATA, METADATA, PYTORCHS_DATA, TAKEN, data_directory
from .._client import Client
from .._paths import join, split

PARTIAL = re.compile(r"(\..*\.[0-9a-f]{32})\.(partial|removed)", re.DOTALL)
ABANDONED_SECONDS = 24 * 3600


class Save:
    """One save, as its coordinator carries it out."""

    def __init__(self, client: Client, path: str, overwrite: bool) -> None:
        self._fs, self.path, self._overwrite = client, path, overwrite
        self.id = uuid.uuid4().hex
        self.data = data_directory(self.id)
        self.staging = ""

    def begin(self) -> None:
        fs, (parent, name) = self._fs, split(self.path)
        if fs.isfile(self.path):
            raise NotADirectoryError(errno.ENOTDIR, "a checkpoint is a directory", self.path)
        if not self._overwrite and fs.exists(join(self.path, METADATA)):
            raise self._taken()
        for directory in (parent, self.path):
            with suppress(OSError):
                self._sweep(directory)
        # Inside, it gets the layout that was set for the checkpoint.
        home = self.path if fs.isdir(self.path) else parent
        self.staging = join(home, f".{name[:50]}.{self.id}.partial")
        fs.makedirs(join(self.staging, self.data))

    def publish(self, metadata: bytes) -> None:
        self._fs.write(join(self.staging, METADATA), metadata)
        if split(self.staging)[0] != self.path:
            with suppress(FileExistsError):
                self._fs.rename(self.staging, self.path, replace=False)
                self.staging = ""
                return
        try:
            self._move_up()
        finally:
            self.clear_away()

    def clear_away(self) -> None:
        """Removes the hidden directory. What this cannot remove is swept up later."""
        if self.staging:
            with suppress(OSError):
                self._remove_partial(self.staging)
            self.staging = ""

    def _move_up(self) -> None:
        fs, ours, current = self._fs, join(self.staging, METADATA), join(self.path, METADATA)
        fs.rename(join(self.staging, self.data), join(self.path, self.data))
        try:
            fs.rename(ours, current, replace=False)
        except FileExistsError:
            if not self._overwrite:
                fs.rmtree(join(self.path, self.data))
                raise self._taken() from None
            # Of two saves that race, each gets just the checkpoint that it has displaced.
            fs.exchange(ours, current)
            with suppress(Exception):
                for name in self._named_by(ours):
                    if DATA.fullmatch(name):
                        fs.rmtree(join(self.path, name))
                    elif PYTORCHS_DATA.fullmatch(name):
                        fs.remove(join(self.path, name))

    def _named_by(self, metadata: str) -> set[str]:
        stored = pickle.loads(self._fs.read(metadata)).storage_data
        return {info.relative_path.partition("/")[0] for info in stored.values()}

    def _sweep(self, directory: str) -> None:
        """Removes what saves that died long ago have left."""
        entries = [it for it in self._fs.scandir(directory) if it.is_dir(follow_symlinks=False)]
        old = [it for it in entries if time.time() - it.stat().st_mtime > ABANDONED_SECONDS]
        for entry in old:
            if PARTIAL.fullmatch(entry.name):
                self._remove_partial(entry.path)
        if directory == self.path and sum(bool(DATA.fullmatch(it.name)) for it in entries) > 1:
            with suppress(Exception):
                in_use = self._named_by(join(directory, METADATA))
                for entry in old:
                    if DATA.fullmatch(entry.name) and entry.name not in in_use:
                        self._fs.rmtree(entry.path)

    def _remove_partial(self, path: str) -> None:
        # A save that lives after all must fail, and not publish what is half removed.
        doomed = path.rpartition(".")[0] + ".removed"
        self._fs.rename(path, doomed)
        self._fs.rmtree(doomed)

    def _taken(self) -> FileExistsError:
        return FileExistsError(errno.EEXIST, TAKEN, self.path)
