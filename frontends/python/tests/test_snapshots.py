import errno

import pytest


def test_a_snapshot_is_read_listed_and_cloned_from(fs, top):
    files = {f"{top}/{number}.bin": bytes([number]) * 9000 for number in range(5)}
    fs.write_many(files)
    fs.create_snapshot("/", "python")
    try:
        for path in files:
            fs.write(path, b"later")
        then = f"/.snapshots/python{top}"
        assert fs.snapshots("/") == ["python"]
        assert fs.read_many(f"/.snapshots/python{path}" for path in files) == list(files.values())
        listing = fs.list_files(then)
        assert listing.read_many(range(len(listing))) == list(files.values())
        with pytest.raises(OSError, match="Read-only") as refusal:
            fs.open(f"{then}/0.bin", "r+b")
        assert refusal.value.errno == errno.EROFS
        fs.clone(f"{then}/3.bin", f"{top}/3.bin")
    finally:
        fs.delete_snapshot("/", "python")
    assert fs.read(f"{top}/3.bin") == files[f"{top}/3.bin"]
    assert not fs.exists("/.snapshots")
    with pytest.raises(FileNotFoundError, match="`flashweave snapshot list` shows them: "):
        fs.delete_snapshot("/", "python")
