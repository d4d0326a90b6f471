"""The samples of one tar file, in WebDataset's convention."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from .._file import File

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}


def samples(file: File, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
    """From the member at `offset` on: each sample, and the offset of what follows it."""
    sample: dict[str, Any] = {}
    earlier: dict[str, tuple[str, ...]] = {}
    end = offset
    try:
        for name, data, after in _members(_decompressed(file), offset):
            directory, slash, base = name.removeprefix("./").rpartition("/")
            stem, _, extension = base.partition(".")
            # That leaves out hidden files, such as those that macOS adds.
            if not stem:
                continue
            key = directory + slash + stem
            if sample and (sample["__key__"] != key or extension.lower() in sample):
                earlier[sample["__key__"]] = tuple(sample)
                yield sample, end
                sample = {}
            if key in earlier and extension.lower() not in earlier[key]:
                raise ValueError(
                    f"in {file.name!r}, the files of the sample {key!r} are not side by side; "
                    "pack it with `tar --sort=name`"
                )
            sample |= {"__key__": key, "__url__": file.name, extension.lower(): data}
            end = after
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        # The cluster's errors have a number, and the decompressors' have none.
        if getattr(error, "errno", None):
            raise
        why = f"{file.name!r} is not a whole tar file ({error}); copy it again, or leave it out"
        raise ValueError(why) from error
    if sample:
        yield sample, end


def _decompressed(file: File) -> Any:
    start = file.peek(tarfile.BLOCKSIZE)
    for magic, decompressor in DECOMPRESSORS.items():
        if start.startswith(magic) and start[257:262] != b"ustar":
            return decompressor(file)
    return file


def _members(stream: Any, offset: int) -> Iterator[tuple[str, bytes, int]]:
    stream.seek(offset)
    with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if member.islnk() or member.issym():
                raise tarfile.TarError(
                    f"{member.name!r} is a link: use tar's --hard-dereference -h"
                )
            if (contents := archive.extractfile(member)) is not None:
                yield member.name, contents.read(), archive.offset
        # tarfile takes a damaged header, or a cut between two members, for the end.
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.TarError(f"it breaks off at byte {archive.offset:,}")
    # A compressed stream is checked at its end.
    while not isinstance(stream, File) and stream.read(1 << 20):
        pass
