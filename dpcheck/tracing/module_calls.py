"""Notes each call of a module during a recorded run, and what a hook would see of it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck.tracing import torch_internals
from dpcheck.tracing.graph import CallEvidence, ModuleCall, Trace, op_of
from dpcheck.tracing.recorder import Recorder
from dpcheck.tracing.torch_internals import autograd_clock, version_of
from dpcheck_engine._base.nested import map_tensors, tensors_in
from dpcheck_engine._base.values import same


class ModuleCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.trace = recorder, recorder.trace
        # For each call that is running: its inputs' versions, and their copies.
        self._inputs: dict[ModuleCall, tuple[list[int], tuple[Any, ...]]] = {}

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._entering(path), prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leaving, with_kwargs=True))
            yield

    def _entering(self, path: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: tuple[Any, ...]) -> None:
            if not self._recorder.is_recording or torch_internals.in_backward_pass():
                return
            parent = self._recorder.call
            call = ModuleCall(
                module, path, parent, self._recorder.stack(), self._recorder.count, autograd_clock()
            )
            self.trace.calls.append(call)
            self._recorder.call = call
            with self._recorder.paused():
                copies = map_tensors(lambda t: t.detach().clone(), args) if _is_watched(module) else ()
                self._inputs[call] = [version_of(tensor) for tensor in tensors_in(args)], copies

        return hook

    def _leaving(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not self._recorder.is_recording or torch_internals.in_backward_pass():
            self.trace.recomputed.append(module)
            return
        call = self._recorder.call
        # Calls that ended in an exception, which the model caught, are still open.
        while call is not None and call.module is not module:
            call = call.parent
        assert call is not None
        self._recorder.call, (versions, copies) = call.parent, self._inputs.pop(call)
        call.ended = autograd_clock()
        if _is_watched(module):
            with self._recorder.paused():
                call.evidence = self._evidence(call, args, kwargs, result, versions, copies)

    def _evidence(
        self,
        call: ModuleCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        versions: list[int],
        copies: tuple[Any, ...],
    ) -> CallEvidence:
        outputs, shadows = tensors_in(result), self.trace.shadows
        output = next((t for t in outputs if t.requires_grad), outputs[0] if outputs else None)
        marks = None if output is None else shadows.read(output)
        # An in-place op on a view takes the gradient straight to the view's base.
        bases = tensors_in([torch_internals.base_of(tensor) for tensor in outputs])
        inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        changed = [t for t, was in zip(tensors_in(args), versions, strict=False) if version_of(t) != was]
        writes = [op for t in changed if t.requires_grad for op in self.trace.writes_to(t, call.first_op)]
        evidence = CallEvidence(
            training=call.module.training,
            args=map_tensors(Tensor.detach, args),
            kwargs=map_tensors(Tensor.detach, kwargs),
            original_args=copies,
            input_nodes=[torch.autograd.graph.get_gradient_edge(tensor).node for tensor in inputs],
            input_op=next(
                (op_of(self._recorder.builder.node_of(t)) for t in tensors_in([args, kwargs])), None
            ),
            returned_type=type(result),
            output=None if output is None else output.detach(),
            output_marks=marks,
            output_mixed=shadows.summarise(marks)[1],
            output_nodes=[t.grad_fn for t in outputs + bases if t.grad_fn and call.made(t.grad_fn)],
            next_op=self._recorder.count,
            overwrites_input=writes[0] if writes else None,
        )

        def keep_gradient(gradient: Tensor | None) -> None:
            if self._recorder.is_recording:
                evidence.differentiated_at = self._recorder.stack()
            elif gradient is not None:
                evidence.output_gradient = gradient.detach()

        if output is not None and output.grad_fn is not None:
            output.register_hook(keep_gradient)
        return evidence


def settle_evidence(trace: Trace) -> None:
    """Call when the backward pass is over. It frees the activations that no measurement reads."""
    with torch_internals.without_modes():
        for evidence in filter(None, (call.evidence for call in trace.calls)):
            if (output := evidence.output) is not None and evidence.output_nodes:
                evidence.overwrites_output = next(iter(trace.writes_to(output, evidence.next_op)), None)
            if output is not None and _is_dense(output):
                evidence.output = output.new_zeros(()).expand(output.shape)
            if _are_alike(evidence.args, evidence.original_args):
                evidence.args = evidence.original_args


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def _are_alike(args: tuple[Any, ...], copies: tuple[Any, ...]) -> bool:
    return len(args) == len(copies) and all(
        _is_dense(arg) and _is_dense(copy) and arg.stride() == copy.stride() and same(arg, copy)
        for arg, copy in zip(args, copies, strict=True)
    )


def _is_watched(module: nn.Module) -> bool:
    # Under `vmap` and its like a tensor has no storage, and no hook gets its gradient.
    has_gradients = torch.is_grad_enabled() and not torch_internals.in_functorch()
    return has_gradients and any(p.requires_grad for p in module.parameters(recurse=False))
