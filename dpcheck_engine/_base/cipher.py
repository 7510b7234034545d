"""Many secret random bits from one key."""

import functools

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_BLOCK = 16
_ZEROS = 1 << 16


class Expander:
    """AES-256 in counter mode."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def integers(self, key: bytes, count: int, dtype: torch.dtype) -> Tensor:
        """Return `count` uniform values of an integer dtype, in memory that the next call overwrites."""
        size = count * dtype.itemsize
        if len(self._buffer) < size + _BLOCK:
            self._buffer = bytearray(size + _BLOCK)
        cipher, view = Cipher(algorithms.AES(key), _counter_mode()).encryptor(), memoryview(self._buffer)
        for start in range(0, size, _ZEROS):
            cipher.update_into(_zeros()[: size - start], view[start:])
        return torch.frombuffer(self._buffer, dtype=dtype, count=count)


def _counter_mode() -> modes.GCM | modes.CTR:
    """Both give the same bits. With AVX-512, OpenSSL runs GCM twice as fast, and without it half as fast."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return modes.GCM(bytes(12))
    return modes.CTR((2).to_bytes(_BLOCK))  # GCM keeps the counter's first two values for its tag.


@functools.cache
def _zeros() -> memoryview:
    return memoryview(bytes(_ZEROS))
