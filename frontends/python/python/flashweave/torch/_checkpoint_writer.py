"""Saving a distributed checkpoint, so that it appears whole or not at all.

The ranks write to a hidden directory beside the checkpoint's, which the coordinator then renames:

    .NAME.ID.partial/data-ID/__RANK_0.distcp
    .NAME.ID.partial/.metadata

Where the name is taken, `data-ID` is moved in, and then `.metadata` is swapped with the old one.
"""

import dataclasses
import errno
import glob
import io
import os
import pickle
import re
import time
import uuid
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .._client import Client, shared
from .._file import File
from .._paths import Path, absolute, join, split
from ._serialization import dump

METADATA = ".metadata"
PARTIAL = re.compile(r"\..*\.[0-9a-f]{32}\.(partial|removed)", re.DOTALL)
OWN_FILE = re.compile(r"(data-[0-9a-f]{32}/)?__\d+_\d+\.distcp")
ABANDONED_SECONDS = 24 * 3600


class CheckpointWriter(StorageWriter):
    """For `torch.distributed.checkpoint.save` and `async_save`.

    It writes PyTorch's own format, which `FileSystemReader` loads from a mount or from a copy. A
    checkpoint that is there already stays whole until the new one is, and other files beside it stay.
    """

    def __init__(
        self, path: Path, *, overwrite: bool = True, client: Client | Path | None = None
    ) -> None:
        self.client, self.overwrite = shared(client), overwrite
        self.path = absolute(path).rstrip("/") or "/"
        self._id = uuid.uuid4().hex

    @property
    def checkpoint_id(self) -> str:
        return f"fw://{self.path}"

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return os.fspath(checkpoint_id).startswith("fw:/")

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self.path = absolute(checkpoint_id).rstrip("/") or "/"

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self._id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("without collectives no rank knows when all are done; use_collectives")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if self.client.isfile(self.path):
            raise NotADirectoryError(errno.ENOTDIR, "a checkpoint is a directory", self.path)
        if not self.overwrite and self.client.exists(join(self.path, METADATA)):
            raise self._taken()
        self._id = uuid.uuid4().hex
        data = f"data-{self._id}"
        self.client.makedirs(join(self._staging, data))
        return [
            dataclasses.replace(plan, storage_data=(self._staging, f"{data}/__{rank}_0.distcp"))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        staging, name = plan.storage_data
        with self.client.open(join(staging, name), "wb", atomic=True) as file:
            results = [_write(file, name, item, planner.resolve_data(item)) for item in plan.items]
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {it.index: it.storage_data for rank in results for it in rank}
        metadata.storage_meta = self.storage_meta()
        if hasattr(filesystem, "CURRENT_DCP_VERSION"):
            metadata.version = filesystem.CURRENT_DCP_VERSION
        self.client.write(join(self._staging, METADATA), pickle.dumps(metadata))
        try:
            self.client.rename(self._staging, self.path)
        except OSError as error:
            # The name is a directory with entries, a symlink to one, or the root.
            if error.errno not in (errno.ENOTEMPTY, errno.ENOTDIR, errno.EEXIST):
                raise
            self._move_in()
        # The checkpoint is saved, whatever becomes of this.
        with suppress(OSError):
            self._sweep()

    @property
    def _staging(self) -> str:
        directory, name = split(self.path)
        return join(directory, f".{name[:50]}.{self._id}.partial")

    def _move_in(self) -> None:
        fs, data = self.client, f"data-{self._id}"
        ours, current = join(self._staging, METADATA), join(self.path, METADATA)
        fs.rename(join(self._staging, data), join(self.path, data))
        try:
            fs.rename(ours, current, replace=False)
        except FileExistsError:
            if not self.overwrite:
                fs.rmtree(join(self.path, data))
                fs.rmtree(self._staging)
                raise self._taken() from None
            # Of two saves that race, each gets just the checkpoint that it has displaced.
            fs.exchange(ours, current)
            with suppress(Exception):
                self._remove_files_of(pickle.loads(fs.read(ours)))
        with suppress(OSError):
            fs.rmtree(self._staging)

    def _remove_files_of(self, displaced: Metadata) -> None:
        names = {info.relative_path for info in displaced.storage_data.values()}
        for name in {name.partition("/")[0] for name in names if OWN_FILE.fullmatch(name)}:
            remove = self.client.remove if name.endswith(".distcp") else self.client.rmtree
            remove(join(self.path, name))

    def _sweep(self) -> None:
        """Removes what saves that died long ago have left beside this one."""
        for path in self.client.glob(join(glob.escape(split(self.path)[0]), ".*")):
            is_partial = PARTIAL.fullmatch(split(path)[1])
            if is_partial and time.time() - self.client.stat(path).st_mtime > ABANDONED_SECONDS:
                # A save that lives after all must fail, and not publish what is half removed.
                doomed = path.removesuffix(is_partial[1]) + "removed"
                self.client.rename(path, doomed)
                self.client.rmtree(doomed)

    def _taken(self) -> FileExistsError:
        why = "a checkpoint is there already; choose another path, or pass overwrite=True"
        return FileExistsError(errno.EEXIST, why, self.path)


def _write(file: File, name: str, item: WriteItem, data: torch.Tensor | io.BytesIO) -> WriteResult:
    start, data_offset = file.tell(), None
    if isinstance(data, io.BytesIO):
        file.write(data.getbuffer())
    else:
        tensor = data.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # torch.save writes all of the storage that a view is of.
        if tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        data_offset = dump(tensor, file)
        data_offset = None if tensor.is_quantized else data_offset
    info: Any = filesystem._StorageInfo(name, start, file.tell() - start)
    # PyTorch's reader ignores this. Ours goes past the archive with it, straight to the bytes.
    info.raw = None if data_offset is None else (data_offset, tensor.dtype, tuple(tensor.shape))
    return WriteResult(index=item.index, size_in_bytes=info.length, storage_data=info)
