"""Shuffling that takes no memory, and is the same in every version of Python."""

import hashlib

_WORD = 2**64 - 1


class Permutation:
    """A shuffled `range(count)`: a Feistel network, run again until it lands below `count`."""

    def __init__(self, count: int, *seed: object) -> None:
        self._count = count
        self._bits = max((count - 1).bit_length() + 1, 4) // 2
        digest = hashlib.blake2b(ascii(seed).encode(), digest_size=48).digest()
        self._keys = [int.from_bytes(digest[at : at + 8], "little") for at in range(0, 48, 8)]

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._count:
            raise IndexError(index)
        bits, mask = self._bits, (1 << self._bits) - 1
        while True:
            left, right = index >> bits, index & mask
            for key in self._keys:
                mixed = (right ^ key) * 0x9E3779B97F4A7C15 & _WORD
                mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _WORD
                left, right = right, left ^ mixed >> 64 - bits
            index = left << bits | right
            if index < self._count:
                return index
