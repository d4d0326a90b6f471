"""Loading a distributed checkpoint."""

import errno
import functools
import io
import math
import os
import pickle
import uuid
from contextlib import ExitStack
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .._checkpoint_files import METADATA
from .._client import Client, shared
from .._file import File
from .._memory import host_destination
from .._paths import Path, absolute, join
from .._ranges import ReadReport
from ._checkpoint_writer import CheckpointWriter
from ._tensors import Batch


class CheckpointReader(StorageReader):
    """For `torch.distributed.checkpoint.load`, with any number of ranks.

    It reads what `CheckpointWriter` wrote straight into the tensors, many at a time, and loads what
    `FileSystemWriter` wrote too. With `strict`, reads into a GPU fail rather than go through host
    memory. Like PyTorch's reader it unpickles, so load only checkpoints that you trust.
    """

    def __init__(
        self, path: Path, *, strict: bool = False, client: Client | Path | None = None
    ) -> None:
        self.client, self.strict, self.path = shared(client), strict, absolute(path)
        self._stored: dict[Any, Any] = {}
        self._save_id: str | None = None
        self.report = ReadReport()
        """Which path this rank's last load took."""

    @property
    def checkpoint_id(self) -> str:
        return f"fw://{self.path}"

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return CheckpointWriter.validate_checkpoint_id(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self.path = absolute(checkpoint_id)

    def read_metadata(self) -> Metadata:
        try:
            metadata: Metadata = pickle.loads(self.client.read(join(self.path, METADATA)))
        except FileNotFoundError:
            why = "there is no checkpoint here; `flashweave ls` shows what there is"
            raise FileNotFoundError(errno.ENOENT, why, self.path) from None
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        metadata.storage_meta.load_id = str(uuid.uuid4())
        return metadata

    def set_up_storage_reader(self, metadata: Metadata, *args: Any, **kwargs: Any) -> None:
        self._stored = metadata.storage_data
        self._save_id = metadata.storage_meta.save_id if metadata.storage_meta else None

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        plan.storage_data = self._save_id
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise OSError(
                errno.ESTALE, "it was replaced while it was loaded; load again", self.path
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        items = [(self._stored[item.storage_index], item) for item in plan.items]
        batch = Batch(self.client, self.strict)
        with ExitStack() as stack:

            @functools.cache
            def opened(name: str) -> File:
                return stack.enter_context(self.client.open(join(self.path, name)))

            for info, item in sorted(items, key=lambda it: (it[0].relative_path, it[0].offset)):
                if getattr(info, "transform_descriptors", None):
                    raise ValueError(
                        f"{self.path!r} uses extensions; load it with FileSystemReader"
                    )
                is_raw = getattr(info, "raw", None) is not None
                (_read_raw if is_raw else _read_item)(
                    batch, opened(info.relative_path), info, item, planner
                )
            batch.finish()
        self.report = batch.report
        future: Future[None] = Future()
        future.set_result(None)
        return future


def _read_raw(batch: Batch, file: File, info: Any, item: ReadItem, planner: LoadPlanner) -> None:
    """Reads only the rows that have a part of what is wanted."""
    offset, dtype, shape = info.raw
    starts = list(item.storage_offsets)
    if shape:
        offset += starts[0] * math.prod(shape[1:]) * dtype.itemsize
        shape, starts[0] = (item.lengths[0], *shape[1:]), 0
    to = _target(item, planner)
    like = torch.empty(shape, dtype=dtype, device="meta")
    batch.copy(file, offset, like, to, lambda rows: _narrow(rows, starts, item.lengths))
    batch.then(lambda: planner.commit_tensor(item, to))


def _read_item(batch: Batch, file: File, info: Any, item: ReadItem, planner: LoadPlanner) -> None:
    def load() -> None:
        data = io.BytesIO(host_destination(stored))
        if item.type == LoadItemType.BYTE_IO:
            planner.load_bytes(item, data)
            return
        to = _target(item, planner)
        batch.allow_host_copy(to, "CheckpointWriter did not write it")
        tensor = torch.load(data, map_location="cpu", weights_only=True)
        to.copy_(_narrow(tensor, item.storage_offsets, item.lengths))
        planner.commit_tensor(item, to)

    stored = torch.empty(info.length, dtype=torch.uint8, device="cpu")
    batch.read(file, info.offset, stored)
    batch.then(load)


def _target(item: ReadItem, planner: LoadPlanner) -> torch.Tensor:
    to = planner.resolve_tensor(item).detach()
    if to.shape != item.lengths:
        sizes = f"{[*item.lengths]} in the checkpoint, and {[*to.shape]} here"
        raise ValueError(f"{item.storage_index.fqn!r} is {sizes}")
    return to


def _narrow(tensor: torch.Tensor, starts: Any, lengths: torch.Size) -> torch.Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(starts, lengths, strict=True))]
