"""Many secret random bits from one key."""

import functools

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_BLOCK = 16
_ZEROS = 1 << 16


class Expander:
    """AES-256 in counter mode, by way of GCM, which OpenSSL runs up to twice as fast. The tag is unused."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def integers(self, key: bytes, count: int, dtype: torch.dtype) -> Tensor:
        """Return `count` uniform values of an integer dtype, in memory that the next call overwrites."""
        size = count * dtype.itemsize
        if len(self._buffer) < size + _BLOCK:
            self._buffer = bytearray(size + _BLOCK)
        cipher, view = Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor(), memoryview(self._buffer)
        for start in range(0, size, _ZEROS):
            cipher.update_into(_zeros()[: size - start], view[start:])
        return torch.frombuffer(self._buffer, dtype=dtype, count=count)


@functools.cache
def _zeros() -> memoryview:
    return memoryview(bytes(_ZEROS))
