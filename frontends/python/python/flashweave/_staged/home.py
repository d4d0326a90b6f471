"""The hidden directory in the cluster that has all drafts for one path.

It lies beside the path, as `.NAME.HASH.staged`. If the path is a directory already it lies inside,
where files get that directory's layout and fileset, and a symlink takes the name beside it. Only
one of the two can be created, so all ranks agree even if the directory appears meanwhile.
"""

import errno
import hashlib
import os
import stat
from contextlib import suppress

from .._client import Client
from .._entries import mode_of
from .._paths import join, split
from .record import Checkpoint

_INSIDE = ".staged"


class Home:
    def __init__(self, fs: Client, checkpoint: Checkpoint) -> None:
        self._fs, self._checkpoint = fs, checkpoint
        parent, name = split(checkpoint.path)
        digest = hashlib.sha256(os.fsencode(name if checkpoint.is_file else f"{name}/"))
        self._beside = join(parent, f".{name[:50]}.{digest.hexdigest()[:16]}.staged")
        self._inside = join(checkpoint.path, _INSIDE)

    def find(self) -> str:
        """Where it is, or would be."""
        if self._checkpoint.is_file or stat.S_ISDIR(self._mode_beside()):
            return self._beside
        return self._inside if self._fs.isdir(self._checkpoint.path) else self._beside

    def create(self) -> str:
        if self.find() == self._inside:
            with suppress(FileExistsError):
                self._fs.symlink(join(split(self._checkpoint.path)[1], _INSIDE), self._beside)
        elif stat.S_ISLNK(self._mode_beside()) and not self._fs.isdir(self._checkpoint.path):
            self._remove_link()
        with suppress(FileExistsError):
            self._fs.makedirs(self.find())
        return self.find()

    def remove_if_empty(self) -> None:
        home = self.find()
        # A link that has been made since the home beside the path was removed is another's.
        has_link = home == self._inside or stat.S_ISLNK(self._mode_beside())
        try:
            self._fs.rmdir(home)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                return
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise
        if has_link and not self._checkpoint.is_file:
            self._remove_link()

    def _mode_beside(self) -> int:
        return mode_of(self._fs._connection, self._beside, follow=False)

    def _remove_link(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            self._fs.remove(self._beside)
