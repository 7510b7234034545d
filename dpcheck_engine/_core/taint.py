"""Follows data through a pass on one sample, and guards the model's state while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dpcheck_engine._base import internals
from dpcheck_engine._base.internals import aten
from dpcheck_engine._base.nested import map_tensors, tensors_in
from dpcheck_engine._base.snapshot import State, tensors_held
from dpcheck_engine._core.randomness import Draws
from dpcheck_engine._penalty.ranges import check_ranges

FREE, MAYBE, DATA = 0, 1, 2

SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
_FILLED_FROM_PYTHON = {aten.lift_fresh, aten.empty, aten.zeros, aten.ones, aten.full}


class Taint(internals.DispatchMode):
    """Marks the memory of every tensor that is computed from the sample.

    Data that passes through Python values loses its mark, so the guarantee never rests on this:
    it decides only what is refused, and which terms are worth testing as a penalty.

    Attributes:
        leaks: The names of the state into which marked data was written in place.
        following: Whether marks still spread. The state is guarded either way.
        raised: Whether an op has raised, which the loss may have caught.
    """

    def __init__(self, state: State, draws: Draws, fields: Sequence[Any], *, synthetic: bool) -> None:
        super().__init__()
        self.state, self._draws = state, draws
        self.leaks: set[str] = set()
        self.following = True
        self.raised = False
        self._synthetic = synthetic
        self._python_fields = not all(isinstance(field, Tensor) for field in fields)
        # Holding each tensor keeps its address from being given to another.
        self._marks: dict[int, tuple[int, Tensor]] = {}
        self._mark([field for field in fields if isinstance(field, Tensor)], DATA)

    def level(self, tensor: Tensor) -> int:
        return self._marks.get(internals.memory_of(tensor), (FREE,))[0]

    def holds_data(self, value: Any) -> bool:
        return any(self.level(tensor) == DATA for tensor in tensors_held(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.no_function_modes():
            kind = getattr(func, "overloadpacket", None)
            level = FREE
            if self.following and kind not in SHAPE_ONLY:
                level = max(map(self.level, tensors_in(args, kwargs)), default=FREE)
            written = tensors_in(internals.written_by(func, args, kwargs))
            names = [name for tensor in written for name in self.state.protect(tensor)]
            if kind is aten._fused_moving_avg_obs_fq_helper and not args[1].any():
                written, names = [], []  # With its observer off, it writes nothing that the input decides.
            if level == DATA:
                self.leaks.update(names)
            try:
                if self._synthetic:
                    check_ranges(kind, args)
                result = self._call(func, args, kwargs)
            except Exception:
                self.raised = True
                raise
            if self.following and self._python_fields and kind in _FILLED_FROM_PYTHON and result.ndim:
                level = max(level, MAYBE)
            if level:
                self._mark(tensors_in(result, written), level)
            return result

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not internals.draws(op, args, kwargs) or (draw := self._draws.begin(args, kwargs)) is None:
            return op(*args, **kwargs)
        with draw:
            rows = draw.together(op, args, kwargs, args[0][None] if isinstance(args[0], Tensor) else None)
            if rows is None:
                draw.seed(0)
                return op(*args, **kwargs)
        return args[0] if internals.facts_of(op).writes else map_tensors(lambda t: t[0].clone(), rows)

    def _mark(self, tensors: list[Tensor], level: int) -> None:
        for tensor in tensors:
            if level > self.level(tensor):
                self._marks[internals.memory_of(tensor)] = (level, tensor)
