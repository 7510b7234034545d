"""One recorded forward and backward pass, and the batches to make them on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dpcheck.checker.analysis.coupling import Coupling, find_coupling
from dpcheck.checker.analysis.gradient_flow import GradientFlow, UnhookedUse, follow_gradients
from dpcheck.checker.analysis.sizes import LARGEST_GUESS, chunk_sizes, first_batches, is_small, of_size
from dpcheck.checker.running import randomness
from dpcheck.checker.running.failures import Failure
from dpcheck.checker.running.gradients import Gradients
from dpcheck.checker.running.runner import Runner
from dpcheck.checker.running.snapshot import Key
from dpcheck.checker.running.state import Write, writes_of_pass
from dpcheck.checker.subject import Subject
from dpcheck.diagnostics.errors import CannotCheckError
from dpcheck.opacus.attention import BY_HAND, refuses_a_valid_call
from dpcheck.opacus.hook_plan import Hooked
from dpcheck.source.written_sizes import numbers_in, where_written
from dpcheck.tracing import torch_internals
from dpcheck.tracing.batches import Batch, read_batch
from dpcheck.tracing.graph import ModuleCall, Trace
from dpcheck.tracing.module_calls import ModuleCalls, settle_evidence
from dpcheck.tracing.recorder import Recorder, TooManyOpsError
from dpcheck_engine._base.values import same


@dataclass(eq=False)
class Run:
    batch: Batch
    trace: Trace
    flow: GradientFlow
    coupling: Coupling
    gradient: Gradients
    # What reached each parameter past the hooks: from terms that read no data, and from the rest.
    penalty: Gradients
    unhooked: Gradients
    writes: dict[Key, Write]

    @property
    def suspects_coupling(self) -> bool:
        coupling = self.coupling
        return coupling.is_suspect or bool(coupling.routers) or any(op.escapes for op in self.trace.ops)

    @property
    def casts_to_half(self) -> bool:
        casts = (op for op in self.trace.ops if op.name == "_to_copy")
        return any(op.settings.get("dtype") in (torch.float16, torch.bfloat16) for op in casts)

    def release(self) -> None:
        """Let go of autograd's nodes. Their hooks point back here, in cycles that no collector sees."""
        for call in self.trace.calls:
            if call.evidence:
                call.evidence.input_nodes.clear()
                call.evidence.output_nodes.clear()
            call.evidence = None
        for use in self.flow.unhooked:
            use.node = None
        self.flow.hooked_nodes.clear()
        self.trace.attributes.clear()


def _backward(runner: Runner, loss: Tensor, trace: Trace) -> Gradients:
    # Without weights there are no numbers, and the pass shows only which layers a checkpoint calls again.
    if not loss.requires_grad or (runner.weightless and not any(map(_is_checkpointed, trace.calls))):
        return Gradients({})
    found = torch.autograd.grad(loss, list(runner.parameters.values()), allow_unused=True)
    named = zip(runner.parameters, found, strict=True)
    gradient = Gradients({name: g.to_dense() for name, g in named if g is not None and not g.is_meta})
    if not gradient.is_finite():
        raise CannotCheckError("the gradient of the loss is not finite, so it cannot be compared")
    return gradient


def _is_checkpointed(call: ModuleCall) -> bool:
    return any(frame.code.co_filename == torch.utils.checkpoint.__file__ for frame in call.stack.frames)


def record_run(runner: Runner, batch: Batch, plan: list[Hooked], max_ops: int) -> Run:
    runner.reset()
    names = {id(parameter): name for name, parameter in runner.parameters.items()}
    shares: dict[bool, dict[str, Tensor]] = {True: {}, False: {}}

    def keep_share(use: UnhookedUse) -> None:
        name, kept = names[id(use.parameter)], shares[use.added_at is not None]

        def hook(gradients: tuple[Tensor | None, ...], _: Any) -> None:
            if (share := gradients[use.slot]) is not None:
                kept[name] = share.detach().to_dense() + kept.get(name, 0)

        use.node.register_hook(hook)

    generators = runner.snapshot.reach.generators
    foreign_state = randomness.foreign_random_state(generators)
    with (
        writes_of_pass(runner) as find_writes,
        torch_internals.reentrant_checkpoints_inlined(),
        runner.pinned(batch) as part,
    ):
        recorder = Recorder(runner.root, part, max_ops)
        with ModuleCalls(recorder).watching(runner.root):
            loss = recorder.forward(lambda: runner.loss(part))
            if not loss.is_meta and not loss.isfinite().all():
                raise CannotCheckError("the loss is not finite, so its gradients cannot be compared")
            flow = follow_gradients(loss, recorder.trace, plan)
            for use in {(use.node, use.slot): use for use in flow.unhooked}.values():
                if id(use.parameter) in names and not runner.weightless:
                    keep_share(use)
            gradient = _backward(runner, loss, recorder.trace)
        writes = find_writes(recorder.trace)
    runner.uses_foreign_randomness |= not same(foreign_state, randomness.foreign_random_state(generators))
    trace = recorder.trace
    settle_evidence(trace)
    penalty, unhooked = Gradients(shares[True]), Gradients(shares[False])
    return Run(batch, trace, flow, find_coupling(trace), gradient, penalty, unhooked, writes)


def record_runs(
    runner: Runner,
    subject: Subject,
    plan: list[Hooked],
    *,
    batch_first: bool,
    max_ops: int,
    only: Batch | None = None,
    assume: Callable[[str], None] = lambda text: None,
) -> tuple[list[Run], dict[int, Failure]]:
    """Return the runs that worked, and by batch size, how the others failed."""
    runs: list[Run] = []
    failures: dict[int, Failure] = {}
    errors: list[BaseException] = []

    def attempt(batch: Batch, *, is_extra: bool = False) -> None:
        try:
            runs.append(record_run(runner, batch, plan, max_ops))
            if len(runs) > 1 and not runs[-1].flow.unhooked and not runs[-1].suspects_coupling:
                # Nothing will be measured against it, and it is as large as the model.
                runs[-1].gradient = Gradients({})
        except TooManyOpsError as error:
            if not is_extra:
                raise CannotCheckError(str(error), subject.place) from None
            assume(f"a batch of {batch.size} was not checked: {error}")
        except (Exception, SystemExit) as error:
            failures[batch.size] = Failure.of(error, batch)
            errors[:] = errors or [error]
            if failures[batch.size].is_ours:
                raise

    batches = [only.take()] if only else first_batches(runner, subject, plan, batch_first, assume)
    for batch in batches:
        attempt(batch)
    first, smallest = batches[0], min(failures, default=0)
    if only is None and subject.real_batch is not None:
        real = read_batch(subject.real_batch, batch_first=batch_first)
        if runs and real.size > batches[-1].size and (is_small(runner, real) or _cuts(runs, real.size)):
            attempt(real, is_extra=True)
    elif only is None and runs:
        for limit in chunk_sizes([run.trace for run in runs])[:1]:
            if limit <= LARGEST_GUESS and is_small(runner, first):
                attempt(of_size(subject, first, limit + 3, assume), is_extra=True)
            else:
                assume(f"the loss cuts up a batch of over {limit} samples, and none so large was tried")
    elif only is None:
        # A size that is written into the model is mostly quoted by the error.
        for size in sorted(set(numbers_in(errors[0])) - set(failures)):
            if not runs and 1 < size <= LARGEST_GUESS and where_written(size, errors[0]):
                attempt(of_size(subject, first, size, assume), is_extra=True)
    if not runs:
        how = "without weights" if runner.weightless else "on the batch"
        failure = next(iter(failures.values()))
        if refuses_a_valid_call(errors[0]):
            cause = "Opacus's DPMultiheadAttention fails on a call that torch's attention takes (DP416)"
            failure = replace(failure, text=f"{failure.text.rstrip('.')}. {cause}: {BY_HAND}")
        raise failure.cannot_check(f"the loss cannot be run {how}")
    if len(runs) == 1 and smallest:
        failures[smallest] = replace(failures[smallest], cause=where_written(runs[0].batch.size, errors[0]))
    # An error's traceback holds this frame, and with it the runs.
    errors.clear()
    runner.uses_torch_randomness = any(op.draws for run in runs for op in run.trace.ops)
    return runs, failures


def _cuts(runs: list[Run], size: int) -> bool:
    return any(limit < size for limit in chunk_sizes([run.trace for run in runs]))
