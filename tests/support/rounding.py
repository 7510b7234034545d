"""Convolutions that round by the size of the batch, since cuDNN picks a kernel for each shape."""

import contextlib

import pytest
import torch


def _as_tf32(tensor):
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@contextlib.contextmanager
def rounding_by_batch_size():
    """float32 is rounded to TF32, and several images are summed in another order than one."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this torch cannot wrap a kernel")
    kernel = torch.library.get_kernel("aten::convolution", "CPU")

    def convolution(keys, images, weight, bias, *options):
        dtype, several = images.dtype, len(images) > 1
        if dtype is torch.float32:
            images, weight = _as_tf32(images), _as_tf32(weight)
        if several:
            images, weight, bias = (
                each if each is None else each.double() for each in (images, weight, bias)
            )
        return kernel.call_boxed(keys, images, weight, bias, *options).to(dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution", convolution, "CPU", with_keyset=True)
        yield
