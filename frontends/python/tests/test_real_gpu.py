"""Reads into the memory of a real GPU. Without one, these are skipped."""

import json
import threading

import flashweave
import flashweave.torch as fw
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import COMMAND, MIB, noise, python, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs an NVIDIA GPU")


def on_gpu(size):
    return torch.full((size,), 0xA5, dtype=torch.uint8, device="cuda")


def bytes_of(tensor):
    return tensor.cpu().numpy().tobytes()


def weights():
    torch.manual_seed(0)
    return {
        "large": torch.randn(5000, 4099, device="cuda"),
        "half": torch.randn(333, 77, device="cuda").to(torch.bfloat16),
        "transposed": torch.randn(40, 30, device="cuda").t(),
        "flags": torch.rand(1001, device="cuda") > 0.5,
        "scalar": torch.tensor(7, device="cuda"),
        "empty": torch.empty(0, 3, device="cuda"),
    }


def assert_same(found, right):
    assert found.keys() == right.keys()
    for name, tensor in right.items():
        assert found[name].is_cuda and torch.equal(found[name], tensor), name


def test_gpu_check_verifies_the_reads_and_the_checksums(lab):
    report = json.loads(run(COMMAND, "gpu-check", "--size", "300MiB", "--json"))
    assert report["verified"] and report["checksum_bytes_per_second"] > 0
    assert report["gpu"] == torch.cuda.get_device_name(0)


@pytest.mark.parametrize("size", [1, 4097, 32 * MIB, 100 * MIB + 13])
def test_a_read_fills_its_part_of_a_tensor_and_nothing_else(fs, top, size):
    fs.write(f"{top}/f", data := noise(size, size))
    tensor = on_gpu(size + 8)
    report = fs.read_into(f"{top}/f", tensor[3:-5])
    assert report.direct_bytes + report.staged_bytes == size
    assert bytes_of(tensor) == b"\xa5" * 3 + data + b"\xa5" * 5


def test_a_read_comes_after_the_work_that_any_stream_has_queued(fs, top):
    fs.write(f"{top}/f", data := noise(1, MIB))
    tensor = on_gpu(MIB)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        before = tensor.clone()
        tensor.zero_()
    fs.read_into(f"{top}/f", tensor)
    torch.cuda.synchronize()
    assert bytes_of(tensor) == data and bytes_of(before) == b"\xa5" * MIB


def test_threads_read_at_once(fs, top):
    data = [noise(n, 40 * MIB + n) for n in range(6)]
    tensors = [on_gpu(len(it)) for it in data]
    fs.write_many({f"{top}/{n}": it for n, it in enumerate(data)})
    threads = [
        threading.Thread(target=fs.read_into, args=(f"{top}/{n}", it))
        for n, it in enumerate(tensors)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(bytes_of(tensor) == right for tensor, right in zip(tensors, data, strict=True))


def test_pinned_tensors_are_host_memory(fs, top):
    fs.write(f"{top}/f", data := noise(2, MIB))
    tensor = torch.empty(MIB, dtype=torch.uint8, pin_memory=True)
    assert fs.read_into(f"{top}/f", tensor).path == "host" and bytes_of(tensor) == data


def test_cupy_arrays_are_filled(fs, top):
    cupy = pytest.importorskip("cupy")
    fs.write(f"{top}/f", data := noise(3, MIB))
    plain = cupy.zeros((256, 1024), dtype="f4")
    managed = cupy.ndarray(MIB, dtype="u1", memptr=cupy.cuda.malloc_managed(MIB))
    for array in (plain, managed):
        fs.read_into(f"{top}/f", array)
        assert array.get().tobytes() == data


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_pytorchs_other_allocators_work(fs, top, allocator, monkeypatch):
    fs.write(f"{top}/f", noise(4, 70 * MIB))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    source = """
        import sys, flashweave, torch
        fs, tensor = flashweave.connect(), torch.zeros(70 << 20, dtype=torch.uint8, device="cuda")
        fs.read_into(sys.argv[1], tensor)
        assert tensor.cpu().numpy().tobytes() == fs.read(sys.argv[1])
    """
    python(source, f"{top}/f")


def test_a_tensor_is_written_from_the_gpu(fs, top):
    tensor = torch.randn(1000, 1000, device="cuda")
    fs.write(f"{top}/f", tensor)
    assert fs.read(f"{top}/f") == bytes_of(tensor)


def test_strict_refuses_without_rdma(fs, top):
    fs.write(f"{top}/f", noise(5, MIB))
    with pytest.raises(OSError, match="must bypass host memory"):
        fs.read_into(f"{top}/f", on_gpu(MIB), strict=True)


def test_safetensors_go_from_the_gpu_and_back(top):
    right, reports = weights(), []
    fw.save_safetensors(right, f"{top}/w")
    assert_same(fw.load_safetensors(f"{top}/w", "cuda", report=reports.append), right)
    assert reports[0].host_bytes == 0
    into = {name: torch.zeros_like(it) for name, it in right.items()}
    fw.load_safetensors(f"{top}/w", into=into)
    assert_same(into, right)


def test_pickles_go_from_the_gpu_and_back(top, opened):
    right, staging = weights(), opened()
    fw.save(right, f"{top}/direct")
    fw.save(right, f"{top}/staged", staging=staging)
    staging.close()
    for name in ("direct", "staged"):
        assert_same(fw.load(f"{top}/{name}"), right)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_async", [False, True])
def test_distributed_checkpoints_go_from_the_gpu_and_back(top, is_async):
    right, writer = weights(), fw.CheckpointWriter(f"{top}/c")
    if is_async:
        dcp.async_save(right, storage_writer=writer, no_dist=True).result()
    else:
        dcp.save(right, storage_writer=writer)
    into = {name: torch.zeros_like(it) for name, it in right.items()}
    reader = fw.CheckpointReader(f"{top}/c")
    dcp.load(into, storage_reader=reader)
    assert_same(into, right)
    assert reader.report.direct_bytes + reader.report.staged_bytes >= right["large"].nbytes


def test_forked_workers_read_beside_a_parent_that_reads_into_the_gpu(fs, top):
    fs.mkdir(f"{top}/a")
    fs.write_many({f"{top}/a/{n:02}.bin": noise(n, 5000) for n in range(32)})
    tensor = on_gpu(5000)
    fs.read_into(f"{top}/a/00.bin", tensor)
    loader = torch.utils.data.DataLoader(
        Files(top), batch_size=None, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for n, sample in enumerate(loader):
        fs.read_into(f"{top}/a/{n:02}.bin", tensor)
        assert bytes_of(sample) == bytes_of(tensor) == noise(n, 5000)
    assert n == 31


class Files(torch.utils.data.Dataset):
    def __init__(self, top):
        self.top, self.fs = top, flashweave.connect()

    def __len__(self):
        return 32

    def __getitem__(self, n):
        data = bytearray(self.fs.read(f"{self.top}/a/{n:02}.bin"))
        return torch.frombuffer(data, dtype=torch.uint8)
