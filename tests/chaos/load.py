"""A writer and a reader on each mount, which check every byte. Any error ends the run.

Each writer changes the files of its own directory, and keeps what they must hold. The other mount
reads them in between, so it must see whatever was closed.
"""

import multiprocessing
import os
import random
import threading
import time
import traceback

FILES = 16


class Directory:
    """One writer's files: where it writes them, where they are read, and what they hold."""

    def __init__(self, written, read):
        self.written, self.read = written, read
        self.contents = [None] * FILES
        self.locks = [threading.Lock() for _ in range(FILES)]
        written.mkdir()

    def change(self, chance):
        number = chance.randrange(FILES)
        with self.locks[number]:
            path, old = self.written / str(number), self.contents[number]
            data = chance.randbytes(chance.randrange(1, 1 << chance.choice([9, 17, 17, 20, 23])))
            kind = (
                "replace"
                if old is None
                else chance.choice(["replace", "overwrite", "append", "delete"])
            )
            if kind == "delete":
                path.unlink()
                self.contents[number] = None
            elif kind == "replace" or len(old) > 8 << 20:
                write(self.written / "new", "wb", 0, data)
                (self.written / "new").rename(path)
                self.contents[number] = data
            else:
                offset = len(old) if kind == "append" else chance.randrange(len(old))
                write(path, "ab" if kind == "append" else "r+b", offset, data)
                self.contents[number] = old[:offset] + data + old[offset + len(data) :]

    def check_any(self, chance):
        self.check(chance.randrange(FILES))

    def check(self, number):
        with self.locks[number]:
            path, expected = self.read / str(number), self.contents[number]
            if expected is None:
                assert not path.exists(), f"{path} was deleted"
                return
            with path.open("rb") as file:
                # Otherwise the kernel's cache would answer, and no drive be read.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                assert file.read() == expected, f"{path} has wrong bytes"


def write(path, mode, offset, data):
    with path.open(mode) as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Load:
    """It has a process of its own. A child that inherited its open files would wait, as it closed
    them, for the very mount that it was started to reconnect."""

    def __init__(self, first, second, seed):
        self.operations = multiprocessing.RawArray("Q", 4)
        self.ending, self.ended, self.checking = (multiprocessing.Event() for _ in range(3))
        self.process = multiprocessing.Process(
            target=self.run, args=(first, second, seed), daemon=True
        )
        self.process.start()

    def run(self, first, second, seed):
        directories = [Directory(first / "a", second / "a"), Directory(second / "b", first / "b")]
        works = [work for it in directories for work in (it.change, it.check_any)]
        threads = [
            threading.Thread(target=self.repeat, args=(number, work, random.Random(seed + number)))
            for number, work in enumerate(works)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.ended.set()
        self.checking.wait()
        for directory in directories:
            for number in range(FILES):
                directory.check(number)

    def repeat(self, number, work, chance):
        try:
            while not self.ending.is_set():
                work(chance)
                self.operations[number] += 1
                time.sleep(0.02)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    def has_passed(self, operations):
        """Whether every thread has done more than this."""
        assert self.process.is_alive(), "a reader or a writer has failed"
        return all(now > then for now, then in zip(self.operations, operations, strict=True))

    def end(self):
        self.ending.set()
        assert self.ended.wait(180), "an operation hangs, or has failed"

    def check_all(self):
        self.checking.set()
        self.process.join(180)
        assert self.process.exitcode == 0, "the last reading has failed"
