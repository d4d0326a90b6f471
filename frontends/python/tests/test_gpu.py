"""Reads into GPU memory, with tests/gpu/driver.c in the place of NVIDIA's driver."""

import os

from support import HERE, python, run

SOURCE = """
    import ctypes, os, sys
    import pytest
    import flashweave

    cuda = ctypes.CDLL("libcuda.so")
    cuda.cuCtxPushCurrent_v2(ctypes.c_void_p(1))

    class Array:
        def __init__(self, *shape, strides=None):
            self.address, self.size = ctypes.c_void_p(), ctypes.c_size_t(4 * shape[0] * shape[1])
            assert cuda.cuMemAlloc_v2(ctypes.byref(self.address), self.size) == 0
            about = {"shape": shape, "typestr": "<f4", "strides": strides, "version": 3}
            self.__cuda_array_interface__ = {"data": (self.address.value, False), **about}

        def download(self):
            stream, host = ctypes.c_void_p(), ctypes.create_string_buffer(self.size.value)
            cuda.cuStreamCreate(ctypes.byref(stream), 1)
            assert cuda.cuMemcpyDtoHAsync_v2(host, self.address, self.size, stream) == 0
            cuda.cuStreamSynchronize(stream)
            return host.raw

    fs, path, data = flashweave.connect(), sys.argv[1], os.urandom(100 << 20)
    fs.write(path, data)
    whole = Array(25, 1 << 20)
    report = fs.read_into(path, whole)
    assert (report.path, report.staged_bytes) == ("staged", len(data)) and "RDMA" in report.fallback
    assert whole.download() == data
    assert ctypes.c_int.in_dll(cuda, "most_busy_streams").value == 2, "copies overlap reads"

    parts, host = [Array(3, 1001 * n, strides=(4004 * n, 4)) for n in range(1, 60)], bytearray(9)
    report = fs.read_ranges([(path, 7 * n, it) for n, it in enumerate([*parts, host])])
    assert report.host_bytes == 9 and host == data[7 * 59 :][:9]
    assert all(it.download() == data[7 * n : 7 * n + it.size.value] for n, it in enumerate(parts))

    for call, kind, words in [
        (lambda: fs.read_into(path, whole, strict=True), OSError, "must bypass host memory"),
        (lambda: fs.read_into(path, parts[0]), ValueError, "larger buffer"),
        (lambda: fs.read_ranges([(path, 1, whole)]), EOFError, "has only"),
        (lambda: fs.read_into(path, Array(2, 2, strides=(4, 8))), TypeError, "not contiguous"),
        (lambda: fs.open(path).readinto(whole), TypeError, "read_into"),
    ]:
        with pytest.raises(kind, match=words):
            call()
"""


def test_arrays_on_a_gpu_are_filled_through_a_pipeline(top, tmp_path):
    driver = HERE.parents[2] / "tests/gpu/driver.c"
    run("cc", "-O2", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so", driver)
    python(SOURCE, f"{top}/f", env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)})
