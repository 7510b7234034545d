"""The one source of secret random bits: AES-256 in counter mode, keyed by the operating system."""

import hashlib
import os
from dataclasses import dataclass

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from dpcheck_engine._base.cipher import Expander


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
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._expander = Expander()

    def read(self, count: int) -> bytes:
        return self._cipher.update(bytes(count))

    def integer(self, bits: int) -> int:
        return int.from_bytes(self.read(bits // 8), "little")

    def integers(self, count: int, dtype: torch.dtype) -> Tensor:
        """Return `count` uniform values of an integer dtype, in memory that the next call overwrites."""
        return self._expander.integers(self.read(32), count, dtype)

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.integer(64))
