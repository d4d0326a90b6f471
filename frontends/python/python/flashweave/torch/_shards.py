"""Tar files of samples."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._client import Client
from .._paths import Path
from . import _tar
from ._permutation import Permutation
from ._stream import Lane, Stream

# A lane's count of shards so far, the offset in the next, and how many samples of that lie before.
Position = tuple[int, int, int]


class TarShards(Stream):
    """As in WebDataset, `a.jpg` and `a.cls` make the sample `{"__key__": "a", "jpg": …, …}`.

    `files` is a pattern or a list, of tar files that may be compressed. The shards are shuffled and
    dealt out to the ranks' workers, each of which shuffles `shuffle` samples at a time; 0 keeps all
    in order. Ranks may get different numbers of samples, unless `samples_per_rank` fixes that by
    stopping early or by going round again. `rank` and `world_size` are the job's by default.
    """

    def __init__(
        self,
        files: Path | Iterable[Path],
        *,
        shuffle: int = 1000,
        seed: int = 0,
        samples_per_rank: int | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        client: Client | Path | None = None,
    ) -> None:
        if shuffle < 0 or (samples_per_rank or 0) < 0:
            raise ValueError("shuffle and samples_per_rank are counts, and cannot be negative")
        super().__init__(files, transform, seed, rank, world_size, client)
        self.shuffle = 1000 if shuffle is True else int(shuffle)
        self.samples_per_rank = samples_per_rank
        self._describe(self.shuffle, samples_per_rank)

    def __len__(self) -> int:
        if self.samples_per_rank is None:
            raise TypeError("the number of samples is not known; samples_per_rank= sets one")
        return self.samples_per_rank

    def _samples(self, lane: Lane, epoch: int, cursor: list[int]) -> Iterator[dict[str, Any]]:
        # The count of samples so far, and then where the block that the next is in starts.
        cursor[:] = cursor or [0, 0, 0, 0]
        size = max(self.shuffle, 1)
        limit = math.inf if self.samples_per_rank is None else len(lane.share(len(self)))
        in_order = self._in_order(lane, epoch, (cursor[1], cursor[2], cursor[3]))
        while cursor[0] < limit:
            number, skipped = divmod(cursor[0], size)
            block = list(itertools.islice(in_order, int(min(size, limit - number * size))))
            order = Permutation(len(block), self.seed, epoch, lane.number, number)
            for turn in range(skipped, len(block)):
                cursor[0] += 1
                if turn + 1 == size:
                    cursor[1:] = block[-1][1]
                yield block[order[turn] if self.shuffle else turn][0]
            if len(block) < size:
                return

    def _in_order(
        self, lane: Lane, epoch: int, start: Position
    ) -> Iterator[tuple[dict[str, Any], Position]]:
        """The lane's samples, each with the position after it."""
        count = len(self.paths)
        order = Permutation(count, self.seed, epoch) if self.shuffle else range(count)
        # Where there are more lanes than shards, those on one shard take its samples in turn.
        mine = range(lane.number % count, count, lane.total)
        place, sharers = lane.number // count, len(range(lane.number % count, lane.total, count))
        first, offset, seen = start
        fruitless = 0
        for turn in itertools.count(first) if self.samples_per_rank else range(first, len(mine)):
            fruitless += 1
            with self.client.open(self.paths[order[mine[turn % len(mine)]]]) as file:
                for sample, after in _tar.samples(file, offset):
                    seen += 1
                    if (seen - 1) % sharers == place:
                        fruitless = 0
                        yield sample, (turn, after, seen)
            offset = seen = 0
            if fruitless > len(mine):
                raise ValueError(
                    f"worker {lane.worker} of rank {lane.rank} gets no samples from its shards, "
                    "and so cannot make up samples_per_rank; use fewer workers"
                )
