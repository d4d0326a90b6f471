import array
import ctypes
import errno
import gc
import glob
import io
import mmap
import os
import pickle
import random
import stat
import zipfile

import flashweave
import numpy as np
import pytest
from support import MIB, noise, python


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except io.UnsupportedOperation:
        return "unsupported"


@pytest.mark.parametrize("mode", ["rb", "wb", "r+b", "w+b", "ab"])
def test_a_file_does_what_a_local_one_does(fs, top, tmp_path, mode):
    dice, start = random.Random(mode), noise(0, 700_000)
    fs.write(f"{top}/f", start)
    (tmp_path / "f").write_bytes(start)

    def readinto(file, size):
        buffer = bytearray(size)
        return file.readinto(buffer), buffer

    with fs.open(f"{top}/f", mode) as ours, (tmp_path / "f").open(mode) as local:
        for step in range(300):
            size = dice.choice([1, 100, 5000, 300_000])
            calls = [
                lambda file: file.read(size),  # noqa: B023
                lambda file: readinto(file, size),  # noqa: B023
                lambda file: file.write(noise(step, size)),  # noqa: B023
                lambda file: (file.tell(), file.readable(), file.writable(), file.seekable()),
            ]
            if mode != "ab":
                calls += [
                    lambda file: file.seek(size * 3),  # noqa: B023
                    lambda file: file.seek(0, os.SEEK_END),
                    lambda file: file.truncate(size * 2),  # noqa: B023
                ]
            if local.readable():
                calls += [lambda file: file.readline(), lambda file: file.read()]
                calls += [lambda file: file.readline(size)]  # noqa: B023
            call = dice.choice(calls)
            assert outcome(call, ours) == outcome(call, local), step
            local.flush()
    assert fs.read(f"{top}/f") == (tmp_path / "f").read_bytes()
    with pytest.raises(ValueError, match="closed file"):
        ours.tell()


def test_text_lines_and_archives_work_on_top(fs, top):
    with fs.open(f"{top}/t", "w") as file:
        print("grüß", "dich", sep="\n", file=file)
    with fs.open(f"{top}/t", "a") as file:
        file.write("end")
    assert list(fs.open(f"{top}/t", "r")) == ["grüß\n", "dich\n", "end"]
    with pytest.raises(LookupError):
        fs.open(f"{top}/t", "w", encoding="no such")
    assert fs.stat(f"{top}/t").st_size == 15
    with fs.open(f"{top}/z", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", noise(1, MIB))
    assert zipfile.ZipFile(fs.open(f"{top}/z")).read("a") == noise(1, MIB)
    with fs.open(f"{top}/n", "wb") as file:
        np.save(file, np.arange(9))
    assert np.load(fs.open(f"{top}/n")).tolist() == list(range(9))


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(48),
        lambda: array.array("d", [0] * 6),
        lambda: np.zeros((2, 3), np.complex64),
        lambda: np.zeros(6, "datetime64[s]"),
        lambda: mmap.mmap(-1, 48),
        lambda: (ctypes.c_int32 * 12)(),
        lambda: flashweave.RegisteredBuffer(48),
    ],
)
def test_any_writable_buffer_can_be_read_into(fs, top, make):
    def raw(buffer):
        return buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(memoryview(buffer))

    fs.write(f"{top}/f", data := noise(2, 60))
    assert fs.open(f"{top}/f").readinto(buffer := make()) == 48
    assert raw(buffer) == data[:48]
    assert fs.read_into(f"{top}/f", buffer := make(), offset=15).nbytes == 45
    assert raw(buffer) == data[15:] + bytes(3)


@pytest.mark.parametrize(("mode", "data"), [("wb", b"new"), ("w", "new")])
def test_an_atomic_file_appears_whole_or_not_at_all(fs, top, mode, data):
    fs.write(path := f"{top}/f", b"old")
    with pytest.raises(KeyError), fs.open(path, mode, atomic=True) as file:
        file.write(data)
        file.flush()
        raise KeyError
    fs.open(path, mode, atomic=True).write(data)
    gc.collect()
    assert (fs.listdir(top), fs.read(path)) == (["f"], b"old")
    with fs.open(path, mode, atomic=True) as file:
        file.write(data)
    assert fs.read(path) == b"new"


def test_a_wrapper_cannot_publish_an_atomic_file_after_an_exception(fs, top):
    with (
        pytest.raises(KeyError),
        fs.open(f"{top}/f", "wb", atomic=True) as file,
        io.TextIOWrapper(file) as text,
    ):
        text.write("half")
        raise KeyError
    assert not fs.exists(f"{top}/f")
    with fs.open(f"{top}/f", "wb", atomic=True) as file, io.TextIOWrapper(file) as text:
        text.write("whole")
    assert fs.read(f"{top}/f") == b"whole"


def test_a_file_that_is_left_open_is_committed_at_exit(fs, top):
    source = """
        import ctypes, flashweave, sys
        fs = flashweave.connect()
        for name, atomic in ("kept", False), ("dropped", True):
            file = fs.open(f"{sys.argv[1]}/{name}", "w", atomic=atomic)
            file.write("text")
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))
    """
    python(source, top)
    assert (fs.listdir(top), fs.read(f"{top}/kept")) == (["kept"], b"text")


def test_many_files_are_written_and_read_together(fs, top):
    sizes = [0, 1, 512, 513, 110 << 10, MIB + 1, 9 * MIB + 3] + [3000] * 600
    files = {f"{top}/{number}": noise(number, size) for number, size in enumerate(sizes)}
    fs.write_many(files)
    assert fs.read_many(files) == list(files.values())
    found = fs.read_many([f"{top}/1", f"{top}/none", top], return_exceptions=True)
    assert [type(it) for it in found] == [bytes, FileNotFoundError, IsADirectoryError]
    with pytest.raises(FileNotFoundError) as raised:
        fs.write_many({f"{top}/no/a": b"a", f"{top}/b": b"b"})
    assert (raised.value.filename, fs.read(f"{top}/b")) == (f"{top}/no/a", b"b")
    one, other = bytearray(5000), np.zeros(MIB, "u1")
    fs.read_ranges([(f"{top}/6", 77, other), (fs.open(f"{top}/4"), 1, one)])
    assert (one, other.tobytes()) == (files[f"{top}/4"][1:5001], files[f"{top}/6"][77 : 77 + MIB])


def test_names_are_handled_as_by_os(fs, top, tmp_path):
    odd = os.fsdecode(b"caf\xe9 [1].txt")
    for name in ["a/x.txt", "a/b/y.txt", "a/b/z.bin", "a/.hidden/h.txt", "c/.dot.txt", odd]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        fs.makedirs(f"{top}/{name}".rpartition("/")[0], exist_ok=True)
        fs.touch(f"fw:{top}/{name}")
    for pattern in ["*", "**/*.txt", "*/", "a/**/*", "?/[bx]*", "*/.*", "a/x.txt", "no/*", "*/b/*"]:
        local = glob.glob(f"{tmp_path}/{pattern}", recursive=True)  # noqa: PTH207
        assert fs.glob(f"{top}/{pattern}") == sorted(it.replace(str(tmp_path), top) for it in local)
    walked = [
        (at.replace(str(tmp_path), top), sorted(d), sorted(f)) for at, d, f in os.walk(tmp_path)
    ]
    assert sorted(fs.walk(top)) == sorted(walked)
    fs.symlink("a", f"{top}/link")
    assert fs.readlink(f"{top}/link") == "a" and fs.isdir(f"{top}/link")
    assert stat.S_ISLNK(fs.stat(f"{top}/link", follow_symlinks=False).st_mode)
    found = fs.stat(f"fw:/{top}/{odd}")
    assert found.st_mtime == pytest.approx(found.st_mtime_ns / 1e9) and found.st_uid == os.geteuid()
    fs.exchange(f"{top}/a", f"{top}/c")
    assert fs.listdir(f"{top}/a") == [".dot.txt"]


def test_mistakes_raise_the_usual_errors_and_say_what_to_do(fs, top):
    fs.write(file := f"{top}/f", bytes(100))
    whole = memoryview(bytearray(20))
    cases = [
        (lambda: fs.open(f"{top}/none"), FileNotFoundError, "flashweave ls.*/none"),
        (lambda: fs.open(f"{top}/no/a", "wb"), FileNotFoundError, "makedirs.*/no/a"),
        (lambda: fs.write(f"{top}/no/a", b""), FileNotFoundError, "makedirs.*/no/a"),
        (lambda: fs.open(file, "xb"), FileExistsError, file),
        (lambda: fs.open(top), IsADirectoryError, top),
        (lambda: fs.listdir(file), NotADirectoryError, file),
        (lambda: fs.rmdir(top), OSError, rf"Errno {errno.ENOTEMPTY}\b"),
        (lambda: fs.rename(file, top, replace=False), FileExistsError, f"{file}' -> '{top}"),
        (lambda: fs.open(file, "rw"), ValueError, "invalid mode"),
        (lambda: fs.open(""), ValueError, "empty"),
        (lambda: fs.read_many(file), TypeError, "list of paths"),
        (lambda: fs.read_into(file, bytearray(99)), ValueError, "99 bytes.*100.*larger buffer"),
        (lambda: fs.read_into(file, bytes(100)), TypeError, "read-only"),
        (lambda: fs.read_into(file, np.zeros((20, 20))[:, 0]), TypeError, "not contiguous"),
        (lambda: fs.read_ranges([(file, 90, whole)]), EOFError, "only 10 bytes"),
        (lambda: fs.read_ranges([(file, 0, whole), (file, 0, whole[5:])]), ValueError, "overlap"),
        (lambda: pickle.dumps(fs.open(file, "ab")), TypeError, "pass its path"),
    ]
    for call, kind, words in cases:
        with pytest.raises(kind, match=words):
            call()
    with fs.open(file, "r+b") as sparse:
        sparse.truncate(1 << 60)
        with pytest.raises(MemoryError, match="in parts"):
            sparse.read()


def test_a_missing_cluster_file_or_cluster_says_what_to_do(own_lab, monkeypatch, tmp_path):
    monkeypatch.delenv("FLASHWEAVE_CLUSTER", raising=False)
    for named in (None, tmp_path / "none.toml"):
        with pytest.raises(FileNotFoundError, match="set FLASHWEAVE_CLUSTER.*flashweave up"):
            flashweave.connect(named)
    (tmp_path / "bad.toml").write_text("cluster = 'a'\nmetdata = []\n")
    with pytest.raises(ValueError, match="(?s)bad.toml.*metdata"):
        flashweave.connect(tmp_path / "bad.toml")
    fs = flashweave.connect(own_lab.folder, timeout=1)
    own_lab.kill("fsd1")
    with pytest.raises(TimeoutError, match="127.0.0.1.*must be running.*flashweave status"):
        flashweave.connect(own_lab.cluster, timeout=0.2)
    with pytest.raises(TimeoutError):
        fs.exists("/a")
