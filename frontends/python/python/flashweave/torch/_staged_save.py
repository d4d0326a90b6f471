"""A distributed checkpoint whose ranks each write to a staging folder."""

import errno

from .._checkpoint_files import METADATA, TAKEN
from .._paths import join
from .._staged.staging import Staging


class StagedSave:
    """One save, as its coordinator carries it out. The metadata is one more part, after the ranks'.

    It is staged only once all ranks have reported, so a save that fails never has all its parts.
    """

    def __init__(self, staging: Staging, path: str, overwrite: bool, ranks: int) -> None:
        if not overwrite and staging.client.exists(join(path, METADATA)):
            raise FileExistsError(errno.EEXIST, TAKEN, path)
        self._staging, self.checkpoint = (
            staging,
            staging._new_checkpoint(path, ranks + 1, overwrite),
        )
        self.path, self.id = self.checkpoint.path, self.checkpoint.id

    def publish(self, metadata: bytes) -> None:
        with self._staging._open_part(self.checkpoint, self.checkpoint.parts - 1) as file:
            file.write(metadata)
