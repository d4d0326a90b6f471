"""Files of records that all have one size."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._client import Client
from .._paths import Path
from ._once import once_per_job
from ._permutation import Permutation
from ._stream import Lane, Stream

BATCH_RECORDS = 256
BATCH_BYTES = 16 << 20
OPEN_FILES = 16384


class FixedRecords(Stream):
    """Yields each record as a tensor of `uint8`, or what `transform` makes of that.

    `files` is a pattern or a list. Each file may start with `header_bytes` that are skipped. The
    files are shuffled and cut into one span for each worker, which shuffles all of its span and so
    opens few files. Every rank gets the same number of records, so up to `world_size - 1` are left
    out of an epoch. By default, the ranks are the job's.
    """

    def __init__(
        self,
        files: Path | Iterable[Path],
        record_bytes: int,
        *,
        header_bytes: int = 0,
        shuffle: bool = True,
        seed: int = 0,
        transform: Callable[[torch.Tensor], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        client: Client | Path | None = None,
    ) -> None:
        if record_bytes < 1 or header_bytes < 0:
            raise ValueError("record_bytes must be at least 1, and header_bytes at least 0")
        super().__init__(files, transform, seed, rank, world_size, client)
        self.record_bytes, self.header_bytes, self.shuffle = record_bytes, header_bytes, shuffle
        sizes = once_per_job(("sizes", self.paths), self._sizes)
        counts = itertools.starmap(self._count, zip(self.paths, sizes, strict=True))
        self._counts = list(counts)
        self._total = sum(self._counts)
        self._describe(record_bytes, header_bytes, shuffle, self._counts)

    def __len__(self) -> int:
        """How many records this rank gets in an epoch."""
        return self._total // self.world_size

    def _sizes(self) -> list[int]:
        return [file.size() for file in self.client._connection.open_many(self.paths)]

    def _count(self, path: str, size: int) -> int:
        count, rest = divmod(size - self.header_bytes, self.record_bytes)
        if rest or count < 0:
            raise ValueError(
                f"{path!r} has {size:,} bytes, which is not a header of {self.header_bytes:,} and "
                f"whole records of {self.record_bytes:,}; check those sizes, and that it is whole"
            )
        return count

    def _samples(self, lane: Lane, epoch: int, cursor: list[int]) -> Iterator[torch.Tensor]:
        def shuffled(count: int, *seed: object) -> Permutation | range:
            return Permutation(count, self.seed, epoch, *seed) if self.shuffle else range(count)

        mine, cursor[:] = lane.share(len(self)), cursor or [0]
        if not mine:
            return
        file_order, order = shuffled(len(self.paths)), shuffled(len(mine), lane.number)
        files = [file_order[place] for place in range(len(self.paths))]
        starts = [0, *itertools.accumulate(self._counts[file] for file in files)]
        # The cuts move too, or with a single file a worker would always get the same records.
        first = shuffled(self._total, "cut")[0] + lane.rank * len(self) + mine.start
        opened = functools.lru_cache(OPEN_FILES)(lambda file: self.client.open(self.paths[file]))
        step = max(1, min(BATCH_RECORDS, BATCH_BYTES // self.record_bytes))
        while batch := range(len(mine))[cursor[0] : cursor[0] + step]:
            reads = []
            for turn in batch:
                number = (first + order[turn]) % self._total
                place = bisect.bisect_right(starts, number) - 1
                offset = self.header_bytes + (number - starts[place]) * self.record_bytes
                reads.append((opened(files[place]), offset, bytearray(self.record_bytes)))
            self.client.read_ranges(reads)
            for _, _, record in reads:
                cursor[0] += 1
                yield torch.frombuffer(record, dtype=torch.uint8)
