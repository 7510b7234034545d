"""Poisson sampling, at exactly the rate that the accountant is told."""

import torch

from dpcheck_engine.mechanism.keystream import Stream

_CHUNK = 1 << 20


def poisson_sample(stream: Stream, candidates: range, batch_size: int, dataset_size: int) -> list[int]:
    """Take each candidate independently, with probability `batch_size / dataset_size`.

    A candidate is taken if its uniform number is below the rate. The two are compared one base-256
    digit at a time, so nothing is rounded, and all but 1 in 256 candidates cost a single byte.
    """
    if batch_size == dataset_size:
        return list(candidates)
    taken: list[int] = []
    for start in range(0, len(candidates), _CHUNK):
        chunk = candidates[start : start + _CHUNK]
        digit, remainder = divmod(batch_size * 256, dataset_size)
        drawn = _digits(stream, len(chunk))
        open_ = (drawn <= digit).nonzero().flatten()
        drawn = drawn[open_]
        while True:
            taken += map(chunk.__getitem__, open_[drawn < digit].tolist())
            open_ = open_[drawn == digit]
            if not len(open_):
                break
            digit, remainder = divmod(remainder * 256, dataset_size)
            drawn = _digits(stream, len(open_))
    return sorted(taken)


def _digits(stream: Stream, count: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(stream.read(count)), dtype=torch.uint8)
