"""One of the two ranks of a test in test_checkpoints.py."""

import sys

import flashweave
import flashweave.torch as fw
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

top = sys.argv[1]
dist.init_process_group("gloo")
list_files = flashweave.Client.list_files
flashweave.Client.list_files = lambda *given: print("listing") or list_files(*given)
assert list(fw.ImageFolder(f"{top}/data").samples) == [(f"{top}/data/a/1.png", 0)]

if dist.get_rank() == 0:
    fs = flashweave.connect()
    fs.write(f"{top}/0.bin", bytes(range(8)))
    assert len(fw.FixedRecords(f"{top}/*.bin", 1)) == 4
    fs.write(f"{top}/1.bin", bytes(range(8, 16)))
dist.barrier()
loaders = [
    fw.ResumableLoader(fw.FixedRecords(f"{top}/*.bin", 1, transform=int), None) for _ in "ab"
]
next(batches := iter(loaders[0]))
dcp.save({"loader": loaders[0]}, storage_writer=fw.CheckpointWriter(f"{top}/loader"))
dcp.load({"loader": loaders[1]}, storage_reader=fw.CheckpointReader(f"{top}/loader"))
assert len(rest := list(batches)) == 7 and list(loaders[1]) == rest

mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(60.0).reshape(6, 10)
by_rows = distribute_tensor(whole, mesh, [Shard(0)])
dcp.save({"w": by_rows}, storage_writer=fw.CheckpointWriter(f"{top}/c"))


class Failing(fw.CheckpointWriter):
    def write_data(self, plan, planner):
        assert dist.get_rank() == 0
        return super().write_data(plan, planner)


with pytest.raises(dcp.CheckpointException):
    dcp.save({"w": by_rows + 1}, storage_writer=Failing(f"{top}/c"))

by_columns = distribute_tensor(torch.zeros(6, 10), mesh, [Shard(1)])
dcp.load({"w": by_columns}, storage_reader=fw.CheckpointReader(f"{top}/c"))
assert by_columns.full_tensor().equal(whole)
dist.destroy_process_group()
