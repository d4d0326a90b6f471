"""Asking the cluster once for a whole job, however many ranks it has."""

import collections
import hashlib
import os
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .._listing import PART_BYTES

T = TypeVar("T")
_asked: collections.Counter[str] = collections.Counter()


def once_per_job(question: object, answer: Callable[[], T]) -> T:
    """The first rank that asks finds the answer, and the others get it from the job's store.

    It is no collective call: a rank that never asks holds nobody up. Only ranks that ask between
    the same two collective calls share an answer, so what is written before a barrier
    is seen after it.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return answer()
    # The store can outlive the processes of an elastic job.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    digest = hashlib.sha256(ascii((attempt, _collectives_so_far(), question)).encode()).hexdigest()
    _asked[digest] += 1
    whole = dist.distributed_c10d._get_default_store()
    store: Any = dist.PrefixStore(f"flashweave/{digest}/{_asked[digest]}", whole)
    if store.add("asked", 1) == 1:
        count = 0
        try:
            value = answer()
            count = _publish(store, pickle.dumps(value))
        finally:
            store.set("parts", str(count))
    else:
        count = int(store.get("parts"))
        # If the first rank failed, each finds out why by itself.
        parts = [store.get(str(number)) for number in range(count)]
        value = pickle.loads(b"".join(parts)) if parts else answer()
    if store.add("answered", 1) == dist.get_world_size() and not isinstance(whole, dist.FileStore):
        for number in range(count):
            store.delete_key(str(number))
    return value


def _collectives_so_far() -> int | None:
    try:
        world: Any = dist.group.WORLD
        return int(world._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None  # Gloo and NCCL count them, and not every back end does.


def _publish(store: Any, data: bytes) -> int:
    starts = range(0, len(data), PART_BYTES)
    for number, start in enumerate(starts):
        store.set(str(number), data[start : start + PART_BYTES])
    return len(starts)
