"""Files of records that all have one size."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._client import Client
from .._paths import Path
from ._once import once_per_job
from ._permutation import Permutation
from ._stream import Lane, Stream

BATCH_RECORDS = 256
BATCH_BYTES = 16 << 20
OPEN_FILES = 16384


class FixedRecords(Stream):
    """Yields each record as a `bytearray`, or what `transform` makes of that.

    `files` is a pattern or a list. Each file may start with `header_bytes` that are skipped. The
    shuffle is over all records of all files. Every rank gets the same number, so up to
    `world_size - 1` records are left out of an epoch. `rank` and `world_size` are the job's by default.
    """

    def __init__(
        self,
        files: Path | Iterable[Path],
        record_bytes: int,
        *,
        header_bytes: int = 0,
        shuffle: bool = True,
        seed: int = 0,
        transform: Callable[[bytearray], Any] | None = None,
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
        self._starts = [0, *itertools.accumulate(counts)]
        self._describe(record_bytes, header_bytes, shuffle, self._starts)

    def __len__(self) -> int:
        """How many records this rank gets in an epoch."""
        return self._starts[-1] // self.world_size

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

    def _samples(self, lane: Lane, epoch: int, cursor: list[int]) -> Iterator[bytearray]:
        total = self._starts[-1]
        order = Permutation(total, self.seed, epoch) if self.shuffle else range(total)
        opened = functools.lru_cache(OPEN_FILES)(lambda file: self.client.open(self.paths[file]))
        mine = lane.share(len(self))
        step = max(1, min(BATCH_RECORDS, BATCH_BYTES // self.record_bytes))
        cursor[:] = cursor or [0]
        while batch := mine[cursor[0] : cursor[0] + step]:
            reads = []
            for turn in batch:
                number = order[turn * lane.ranks + lane.rank]
                file = bisect.bisect_right(self._starts, number) - 1
                offset = self.header_bytes + (number - self._starts[file]) * self.record_bytes
                reads.append((opened(file), offset, bytearray(self.record_bytes)))
            self.client.read_ranges(reads)
            for _, _, record in reads:
                cursor[0] += 1
                yield record
