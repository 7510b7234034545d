"""Watches a forward pass, op by op and module by module."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from dpcheck import torch_internals
from dpcheck.batches import Batch
from dpcheck.torch_internals import DispatchMode, Operator, autograd_clock, signature_of, version_of
from dpcheck.tracing.ownership import Effect, Propagation
from dpcheck.tracing.shadows import Shadows, layout_of
from dpcheck.tracing.sources import Stack
from dpcheck.tracing.trace import CallEvidence, ModuleCall, Op, Operand, Trace, op_of
from dpcheck_engine._base.nested import map_tensors, tensors_in

# These read a tensor's memory without going through the dispatcher.
_SILENT_ESCAPES = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Recorder:
    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.trace = Trace(batch, Shadows(batch.size))
        self._model = model
        self._names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
        self._open: list[tuple[ModuleCall, list[int], tuple[Any, ...]]] = []
        self._entry: FrameType | None = None
        self._recording = False
        self._opaque_fields = False
        self._mark_batch(batch)

    def _mark_batch(self, batch: Batch) -> None:
        shadows = self.trace.shadows
        for field, axis in batch.fields():
            if isinstance(field, Tensor):
                shadows.own_by_row(field, axis)
            elif tensors_in(field):
                for sample, record in enumerate(field):
                    for tensor in tensors_in(record):
                        shadows.own(tensor, torch.full([1] * tensor.dim(), sample))
            else:
                self._opaque_fields = True
        for number, tensor in enumerate(tensors_in(batch.data)):
            shadows.of(tensor).last_write = self.trace.graph.placeholder(f"batch_{number}")

    @contextlib.contextmanager
    def watching_modules(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._entering(path), prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leaving, with_kwargs=True))
            yield

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        self._entry, self._recording = sys._getframe(), True
        try:
            with _Ops(self), _Escapes(self):
                loss = run()
        finally:
            self._entry, self._recording = None, False
        result = self._node_of(loss)
        self.trace.graph.output(result)
        self.trace.loss_op = op_of(result)
        return loss

    def _stack(self) -> Stack:
        return Stack.capture(sys._getframe(1), self._entry)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was, self._recording = self._recording, False
        try:
            yield
        finally:
            self._recording = was

    def _entering(self, path: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: tuple[Any, ...]) -> None:
            if not self._recording or torch_internals.in_backward_pass():
                return
            parent = self._open[-1][0] if self._open else None
            call = ModuleCall(module, path, parent, self._stack(), len(self.trace.ops), autograd_clock())
            self.trace.calls.append(call)
            with self._paused():
                copies = map_tensors(lambda t: t.detach().clone(), args) if _is_watched(module) else ()
                self._open.append((call, [version_of(tensor) for tensor in tensors_in(args)], copies))

        return hook

    def _leaving(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not self._recording or torch_internals.in_backward_pass():
            self.trace.recomputed.append(module)
            return
        # Calls that ended in an exception, which the model caught, are still open.
        while self._open[-1][0].module is not module:
            self._open.pop()
        call, versions, copies = self._open.pop()
        call.ended = autograd_clock()
        if _is_watched(module):
            with self._paused():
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
            input_op=next((op_of(self._node_of(t)) for t in tensors_in([args, kwargs])), None),
            returned_type=type(result),
            output=None if output is None else output.detach(),
            output_marks=marks,
            output_mixed=shadows.summarise(marks)[1],
            output_nodes=[t.grad_fn for t in outputs + bases if t.grad_fn and call.made(t.grad_fn)],
            next_op=len(self.trace.ops),
            overwrites_input=writes[0] if writes else None,
        )

        def keep_gradient(gradient: Tensor | None) -> None:
            if self._recording:
                evidence.differentiated_at = self._stack()
            elif gradient is not None:
                evidence.output_gradient = gradient.detach()

        if output is not None and output.grad_fn is not None:
            output.register_hook(keep_gradient)
        return evidence

    def _node_of(self, tensor: Tensor) -> fx.Node:
        shadow = self.trace.shadows.of(tensor)
        node = shadow.views.get(layout_of(tensor), shadow.last_write)
        if node is None:
            node = shadow.last_write = self.trace.graph.placeholder("state")
            node.meta["name"] = self._names.get(id(tensor))
        return node

    def run_op(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._recording:
            return operator(*args, **kwargs)
        signature, shadows = signature_of(operator), self.trace.shadows
        with torch.no_grad(), self._paused():
            step = Propagation(shadows, operator, signature.bind(args, kwargs))
            operands = [
                Operand(name, self._node_of(tensor), *step.summaries[id(tensor)], tensor.requires_grad)
                for name, value in step.arguments.items()
                for tensor in tensors_in(value)
                if name != "out"
            ]
        result = operator(*args, **kwargs)
        with torch.no_grad(), self._paused():
            effect = step.finish(result)
            if (
                signature.name == "lift_fresh"
                and self._opaque_fields
                and result.shape[:1] == (shadows.batch_size,)
            ):
                # Made in Python with a row a sample: most likely from the fields that are not tensors.
                shadows.own_by_row(result, 0)
                effect.owned = True
            op = self._append(operator, signature.name, operands, effect)
            op.settings = {name: value for name, value in step.arguments.items() if not tensors_in(value)}
            for shadow in map(shadows.of, step.written()):
                shadow.writers.append(op)
                shadow.last_write, shadow.views = op.node, {}
            op.draws = signature.random and op.settings.get("dropout_p") != 0
            for output in reversed(tensors_in(result)):
                op.shape = tuple(output.shape)
                shadow = shadows.of(output)
                shadow.views[layout_of(output)] = op.node
                shadow.last_write = shadow.last_write or op.node
            if step.reads_owned and isinstance(result, int | float | complex):
                op.escapes, op.value = True, result
        return result

    def note_escape(self, function: Callable[..., Any], tensor: Tensor) -> None:
        if not self._recording:
            return
        with self._paused():
            owned, mixed = self.trace.shadows.summarise(self.trace.shadows.read(tensor))
            if owned:
                operand = Operand("self", self._node_of(tensor), owned, mixed, needs_gradient=False)
                self._append(function, function.__name__, [operand], Effect(owned, mixed)).escapes = True

    def _append(self, target: Callable[..., Any], name: str, operands: list[Operand], effect: Effect) -> Op:
        trace = self.trace
        node = trace.graph.create_node("call_function", target, tuple(o.node for o in operands), name=name)
        call = self._open[-1][0] if self._open else None
        backward = torch_internals.in_backward_pass()
        op = Op(
            name, node, len(trace.ops), autograd_clock(), self._stack(), call, operands, effect, {}, backward
        )
        node.meta.update(op=op, module=call.path if call else None, source=op.stack)
        trace.ops.append(op)
        return op


def _is_watched(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters(recurse=False))


class _Ops(DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run_op(func, args, kwargs or {})


class _Escapes(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SILENT_ESCAPES:
            self._recorder.note_escape(func, args[0])
        return func(*args, **(kwargs or {}))
