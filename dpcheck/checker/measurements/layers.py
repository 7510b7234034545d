"""Measures, call by call, what Opacus would compute against the true gradient. Opacus is not needed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dpcheck.checker.measurements.one_sample_loop import sample_weight
from dpcheck.checker.running.failures import Failure
from dpcheck.checker.running.gradients import Gap, Gradients, gap_between
from dpcheck.checker.running.runner import Runner
from dpcheck.opacus.hook_plan import Hooked
from dpcheck.opacus.quirks import Quirk, quirks_of
from dpcheck.tracing.graph import CallEvidence, ModuleCall
from dpcheck.tracing.torch_internals import forward_hooks_of
from dpcheck_engine._base.nested import map_tensors

_HALVES = (torch.float16, torch.bfloat16)
# Half precision is allowed this gap on any model, and more where the true gradient moves as far.
_HALF_ROUNDING = 0.05


@dataclass(frozen=True)
class Measured:
    """A way of getting one call's gradients: how it failed, or by what share it was wrong."""

    hooked: Hooked
    call: ModuleCall
    quirk: Quirk | None = None
    failure: Failure | None = None
    # `None` where it could not be measured, and zero where it was right.
    error: float | None = None

    @property
    def rounds_input_to(self) -> str | None:
        """The half precision to which a replay casts a wider input."""
        evidence = self.call.evidence
        if not evidence or evidence.output is None or evidence.output.dtype not in _HALVES:
            return None
        is_wider = any(getattr(arg, "dtype", None) is torch.float32 for arg in evidence.args[:1])
        return str(evidence.output.dtype).removeprefix("torch.") if is_wider else None


def _error(gap: Gap, tolerance: float) -> float:
    return max(gap.overall, 1e-6) if gap.worst > tolerance else 0.0


class CallProbe:
    def __init__(self, runner: Runner, hooked: Hooked, call: ModuleCall, evidence: CallEvidence) -> None:
        self.runner, self.hooked, self.call, self.evidence = runner, hooked, call, evidence
        self.parameters = {name: p for name, p in runner.parameters.items() if id(p) in hooked.covers}

    def _backprops(self) -> Tensor:
        """Return the output's gradient, or a stand-in where an in-place op kept it from the hook."""
        evidence = self.evidence
        assert evidence.output is not None
        if evidence.output_gradient is not None:
            return evidence.output_gradient
        generator = torch.Generator().manual_seed(0)
        return torch.randn(evidence.output.shape, generator=generator, device="cpu").to(evidence.output)

    def _weights(self, like: Tensor, axis: int) -> Tensor:
        weights = like.new_tensor([sample_weight(row) for row in range(like.shape[axis])])
        return weights.view([-1 if dim == axis else 1 for dim in range(like.dim())])

    def _half_dtype(self) -> torch.dtype | None:
        tensors = [t for t in (*self.evidence.args, self.evidence.output) if isinstance(t, Tensor)]
        return next((t.dtype for t in tensors if t.dtype in _HALVES), None)

    def _precision(self, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
        assert self.evidence.output is not None
        if dtype in _HALVES and all(p.dtype is torch.float32 for p in self.parameters.values()):
            return torch.autocast(self.evidence.output.device.type, dtype)
        return contextlib.nullcontext()

    def _in_float32(self) -> "CallProbe":
        """The module keeps its wider weights until the runner is reset."""
        module = self.hooked.module
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in _HALVES:
                tensor.data = tensor.data.float()
        names = "args", "kwargs", "original_args", "output", "output_gradient"
        values = {name: getattr(self.evidence, name) for name in names}
        wide = map_tensors(lambda t: t.float() if t.dtype in _HALVES else t, values)
        return CallProbe(self.runner, self.hooked, self.call, replace(self.evidence, **wide))

    def weighted_gradient(
        self, compute: Callable[[], Tensor] | None = None, order: list[int] | None = None
    ) -> Gradients:
        """Return the rows' gradients, summed with unequal weights: of the real call, or of `compute`.

        `order` gives each row's sample, if they are not in the batch's order.
        """
        args, kwargs = map_tensors(Tensor.clone, (self.evidence.original_args, self.evidence.kwargs))
        with self._precision(self._half_dtype()):
            output = compute() if compute else self.hooked.module(*args, **kwargs)
        if not output.requires_grad:
            return Gradients({})
        backprops = self._backprops()
        axis = self.hooked.sample_axis
        weights = self._weights(backprops, axis)
        backprops = backprops * (weights[(slice(None),) * axis + (order,)] if order else weights)
        found = torch.autograd.grad(output, list(self.parameters.values()), backprops, allow_unused=True)
        return Gradients(
            {n: g.to_dense() for n, g in zip(self.parameters, found, strict=True) if g is not None}
        )

    def quirks(self) -> list[Quirk]:
        module, evidence = self.hooked.module, self.evidence
        assert evidence.output is not None
        quirks = list(quirks_of(module, evidence.args, evidence.kwargs, evidence.output))
        if forward_hooks_of(module) or "forward" in vars(module):
            problem = "has a hook or a replaced forward that changes its output, which Opacus does not see"
            remedy = "make that change in a module of its own, after the layer"
            stock = functools.partial(type(module).forward, module, *evidence.args)
            quirks.append(Quirk(problem, remedy, stock, may_be_harmless=True))
        return quirks

    def built_in_sampler(self) -> Iterator[Measured]:
        for quirk in self.quirks():
            error = None if quirk.triggered else 0.0
            if quirk.as_computed and quirk.triggered:
                # If the stand-in cannot run, the error stays unmeasured, which counts as wrong.
                with contextlib.suppress(RuntimeError, IndexError, TypeError):
                    gap = gap_between(self.weighted_gradient(quirk.as_computed), self.weighted_gradient())
                    error = _error(gap, self.runner.rounding / 100)
            yield Measured(self.hooked, self.call, quirk, error=error)

    def per_sample_function(self) -> Measured:
        """Run the registered sampler, or replay the module under `vmap` on its first input alone."""
        try:
            got, true = self._by_function(), self.weighted_gradient()
        except Exception as error:
            return Measured(self.hooked, self.call, failure=Failure.of(error))
        gap, tolerance = gap_between(got, true), self.runner.rounding
        if gap.worst > tolerance and self._half_dtype():
            # Rounding to so few bits would pass for an error. Not every module runs with more.
            with contextlib.suppress(Exception), self.runner.without_autocast():
                wide = self._in_float32()
                exact = wide.weighted_gradient()
                if gap.worst <= max(_HALF_ROUNDING, 3 * gap_between(true, exact).worst):
                    gap = gap_between(wide._by_function(), exact)
        return Measured(self.hooked, self.call, error=_error(gap, tolerance))

    def _by_function(self) -> Gradients:
        axis = self.hooked.sample_axis
        backprops = self._backprops().movedim(axis, 0)
        inputs = [arg.clone().movedim(axis, 0) if axis else arg.clone() for arg in self.evidence.args]
        if self.hooked.sampler:
            by_parameter = self.hooked.sampler(self.hooked.module, inputs, backprops)
            each = {name: by_parameter[p] for name, p in self.parameters.items() if p in by_parameter}
        else:
            each = self._replay(inputs[0], backprops)
        for name, rows in each.items():
            if rows.shape != (len(backprops), *self.parameters[name].shape):
                raise ValueError(f"the gradients of {name} have shape {list(rows.shape)}")
        return Gradients({name: (rows * self._weights(rows, 0)).sum(0) for name, rows in each.items()})

    def replay_failure(self) -> Failure | None:
        """Replay the module for its errors alone, which takes no values."""
        axis = self.hooked.sample_axis
        assert self.evidence.output is not None
        try:
            self._replay(
                self.evidence.args[0].clone().movedim(axis, 0), self.evidence.output.movedim(axis, 0)
            )
        except Exception as error:
            return Failure.of(error)
        return None

    def _replay(self, inputs: Tensor, backprops: Tensor) -> dict[str, Tensor]:
        module, axis = self.hooked.module, self.hooked.sample_axis
        local = {id(p): name for name, p in module.named_parameters()}
        # As in Opacus, the output's dtype decides the input's, and with it whether autocast is on.
        if inputs.is_floating_point() and {inputs.dtype, backprops.dtype} & set(_HALVES):
            inputs = inputs.to(backprops.dtype)

        def contribution(values: dict[str, Tensor], row: Tensor, backprop: Tensor) -> Tensor:
            renamed = {local[id(self.parameters[name])]: value for name, value in values.items()}
            with self._precision(row.dtype if row.is_floating_point() else backprop.dtype):
                output = torch.func.functional_call(module, renamed, (row.unsqueeze(axis),))
                return (output * backprop.unsqueeze(axis)).sum()

        values = {name: p.detach() for name, p in self.parameters.items()}
        return torch.func.vmap(torch.func.grad(contribution), in_dims=(None, 0, 0))(values, inputs, backprops)
