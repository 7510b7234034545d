"""The one source of secret random bits: AES-256 in counter mode, keyed by the operating system."""

import functools
import hashlib
import os
from dataclasses import dataclass

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_BLOCK = 16
_ZEROS = 1 << 16


@dataclass(frozen=True)
class Keys:
    """Hands out keys. Without a seed it holds no secret, so no copy, fork or checkpoint can repeat one."""

    seed: int | None
    rank: int

    def key(self, purpose: str, step: int) -> bytes:
        if self.seed is None:
            return os.urandom(32)
        return hashlib.sha256(repr((self.seed, self.rank, purpose, step)).encode()).digest()


class Stream:
    """The keystream of one key. Each key makes one stream, so the counter may start at zero."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK))).encryptor()
        self._buffer = bytearray()

    def read(self, count: int) -> bytes:
        return self._cipher.update(bytes(count))

    def integer(self, bits: int) -> int:
        return int.from_bytes(self.read(bits // 8), "little")

    def integers(self, count: int, dtype: torch.dtype) -> Tensor:
        """Return `count` uniform values of an integer dtype, in memory that the next call overwrites."""
        size = count * dtype.itemsize
        if len(self._buffer) < size + _BLOCK:
            self._buffer = bytearray(size + _BLOCK)
        # A key of its own, so that either mode may start its counter afresh.
        cipher = Cipher(algorithms.AES(self.read(32)), _counter_mode()).encryptor()
        view = memoryview(self._buffer)
        for start in range(0, size, _ZEROS):
            cipher.update_into(_zeros()[: size - start], view[start:])
        return torch.frombuffer(self._buffer, dtype=dtype, count=count)

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.integer(64))


def _counter_mode() -> modes.GCM | modes.CTR:
    """Both give the same bits. With AVX-512, OpenSSL runs GCM twice as fast, and without it half as fast."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return modes.GCM(bytes(12))
    return modes.CTR((2).to_bytes(_BLOCK))  # GCM keeps the counter's first two values for its tag.


@functools.cache
def _zeros() -> memoryview:
    return memoryview(bytes(_ZEROS))
