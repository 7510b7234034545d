"""The few torch functions that a vectorised pass must meet before they become ATen ops."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpcheck_engine._base import fast_internals, internals
from dpcheck_engine._base.nested import tensors_in
from dpcheck_engine._core import eager
from dpcheck_engine._core.kernels import RECURRENT
from dpcheck_engine._fast.batching import Batching
from dpcheck_engine._fast.linear_layer import linear
from dpcheck_engine._fast.per_sample import PerSample
from dpcheck_engine._fast.rules.embedding_bag import embedding_bag
from dpcheck_engine._fast.rules.reads import to_list
from dpcheck_engine._fast.stand_ins import item_or_stand_in

_RAW_MEMORY = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage}
_RAW_MEMORY |= {Tensor.apply_, Tensor.map_, Tensor.map2_}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SPECIAL = {*RECURRENT, *_RAW_MEMORY, _SET_DATA, Tensor.item, Tensor.tolist, F.embedding, F.embedding_bag}


class Functions(TorchFunctionMode):
    def __init__(self, batching: Batching) -> None:
        super().__init__()
        self._batching = batching

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return linear(self._batching, *args, **kwargs)
        if func is F.cross_entropy:
            return self._cross_entropy(args, kwargs)
        if func not in _SPECIAL:
            return eager.call(func, args, kwargs)
        if func is Tensor.item:
            return item_or_stand_in(self._batching.group, args[0])
        if func in RECURRENT:
            # The layer runs as its matrix products, and not as one opaque kernel.
            with internals.switched_off("mkldnn"):
                return eager.call(func, args, kwargs)
        if func in (F.embedding, F.embedding_bag):
            # The sums are dense either way, and a sparse gradient has no per-sample form.
            kwargs = kwargs | {"sparse": False}
            return (embedding_bag if func is F.embedding_bag else func)(*args, **kwargs)

        with internals.no_dispatch_modes():
            varying = [t for t in map(self._batching.resolve, tensors_in(args)) if isinstance(t, PerSample)]
            if varying and func is Tensor.tolist:
                return to_list(self._batching.group, varying[0])
            if varying:
                what = "assigning `.data`" if func == _SET_DATA else f"`{func.__name__}`"
                self._batching.group.stop(f"{what} needs the memory of a tensor that depends on the sample")
            if func.__name__ in internals.UNSEEN_WRITES:
                self._batching.protect(args[0])
        return func(*args, **kwargs)

    def _cross_entropy(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        group = self._batching.group
        # A hook, or a mode of the loss's own, could keep the log-probabilities.
        group.in_cross_entropy = (
            fast_internals.is_innermost(self._batching) and fast_internals.saves_plainly()
        )
        try:
            return F.cross_entropy(*args, **kwargs)
        finally:
            group.in_cross_entropy = False
