import multiprocessing
import os
import pickle
from pathlib import Path

import flashweave
import pytest
from support import MIB, noise, wait_until


def test_a_listing_has_every_file_and_follows_symlinks_but_not_in_circles(fs, top):
    sizes = {"a.JPG": 0, "b.jpg": 9, "d/c.jpg": 4000, "d/e/f.jpg": MIB + 1, "d/g.jpg": 13 * MIB}
    files = {f"{top}/{name}": noise(name, size) for name, size in sizes.items()}
    fs.makedirs(f"{top}/d/e/empty")
    fs.write_many({**files, f"{top}/notes.txt": b""})
    with fs.open(f"{top}/d/e/f.jpg", "r+b") as file:
        file.write(b"patched")
    files[f"{top}/d/e/f.jpg"] = b"patched" + files[f"{top}/d/e/f.jpg"][7:]
    for target, link in [("..", "d/up"), ("d/e", "same"), ("d/c.jpg", "l.jpg"), ("no", "z.lost")]:
        fs.symlink(target, f"{top}/{link}")
    files[f"{top}/same/f.jpg"] = files[f"{top}/d/e/f.jpg"]
    files[f"{top}/l.jpg"] = files[f"{top}/d/c.jpg"]

    listing = fs.list_files(top, ".jpg")
    assert dict(zip(listing, listing.read_many(range(len(listing))), strict=True)) == files
    assert [listing.size(number) for number in range(7)] == [len(files[it]) for it in listing]
    assert list(listing.directories()) == ["", "d", "d/e", "d/e/empty", "same", "same/empty"]
    with pytest.raises(FileNotFoundError, match="z.lost"):
        fs.list_files(top, ".lost").read_many([-1])
    with pytest.raises(IndexError):
        listing.read_many([7])

    listing.save(saved := f"{top}/saved")
    for copy in (fs.load_listing(saved), pickle.loads(pickle.dumps(listing))):
        assert copy[:] == listing[:] and copy.read_many([3]) == [files[listing[3]]]
    whole = fs.read(saved)
    newer, flipped = whole[:8] + b"\2" + whole[9:], whole[:40] + bytes([whole[40] ^ 1]) + whole[41:]
    for data, words in [
        (whole[:-1], "cut"),
        (flipped, "damaged"),
        (newer, "newer"),
        (b"x", "not a"),
    ]:
        fs.write(saved, data)
        with pytest.raises(ValueError, match=words):
            fs.load_listing(saved)


def test_an_epoch_needs_no_metadata_node(own_lab):
    fs = flashweave.connect(own_lab.cluster, timeout=3)
    files = {f"/{n:04}.bin": noise(n, 600 + n * 40) for n in range(2500)}
    # A page tells of a segment with its first file there, even if that file is not wanted.
    fs.write_many({"/0.txt": bytes(600), **files})
    listing = fs.list_files("/", ".bin")
    listing.read_many([0])
    with own_lab.frozen("fsd1"):
        assert listing.read_many(range(2500)) == list(files.values())


def test_a_stale_listing_gives_a_whole_version_of_each_file(fs, top):
    old = {f"{top}/{name}": noise(name, 5 * MIB) for name in "abc"}
    fs.write_many(old)
    listing = fs.list_files(top)
    new = [noise(1, 5 * MIB), noise(2, 1000)]
    fs.write_many(zip(old, new, strict=False))
    fs.remove(f"{top}/c")

    def has_moved_on():
        found = listing.read_many([0, 1])
        assert all(it in versions for it, *versions in zip(found, old.values(), new, strict=False))
        return found == new

    def is_gone():
        try:
            assert listing.read_many([2]) == [old[f"{top}/c"]]
        except FileNotFoundError:
            return True

    wait_until(has_moved_on)
    wait_until(is_gone)


def mapped_listings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if "flashweave-listing" in line}


def report_memory(listing, pipe):
    pipe.send((listing[-1], mapped_listings()))


def test_a_listing_is_small_and_spawned_workers_map_the_same_memory(fs, top):
    fs.write_many({f"{top}/n01440764_{n:05}.JPEG": bytes(600) for n in range(5000)})
    listing = fs.list_files(top)
    assert listing.nbytes < 70 * len(listing)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=report_memory, args=(listing, theirs))
    child.start()
    assert ours.recv() == (listing[-1], {os.fstat(listing._native.fileno()).st_ino})
    child.join()
