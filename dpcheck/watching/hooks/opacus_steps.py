"""Opacus's steps: what each one is about to clip and release."""

from __future__ import annotations

import math
import weakref
from typing import Any

from opacus.optimizers import DPOptimizer
from opacus.optimizers.ddp_perlayeroptimizer import DistributedPerLayerOptimizer
from opacus.utils.adaptive_clipping.adaptive_clipping_utils import DPTensorFastGradientAdaptiveClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import nn

from dpcheck.tracing.sources import Stack
from dpcheck.watching import fingerprints
from dpcheck.watching.events import Release, Setup, Step
from dpcheck.watching.hooks.opacus_setup import family
from dpcheck.watching.hooks.torch_optimizers import note_cleared
from dpcheck.watching.labels import NOTHING, Pass, Sample, clock, of_type
from dpcheck.watching.loop import Failed, Loop, Observer
from dpcheck.watching.models import bare, held_by, innermost, is_ghost
from dpcheck.watching.modes import unmodelled_optimizer
from dpcheck.watching.optimizer_checks import check_private_optimizer, outline_of
from dpcheck.watching.passes import observe_backward, rows_of
from dpcheck.watching.sites import here, place_of
from dpcheck.watching.tables import IdTable


def install(loop: Loop) -> None:
    inside: IdTable[bool] = IdTable()
    loop.explain = lambda error: _explain(loop, error)

    def pre_step(self: Any, *args: Any, **kwargs: Any) -> Observer:
        # A subclass's `pre_step` calls its parent's.
        if self in inside:
            return
        step = _examine(loop, self)
        release = _clip(loop, step)
        if loop.session.is_about_to_raise:
            return
        inside[self] = True
        result = yield
        inside.pop(self)
        if isinstance(result, Failed):
            return
        step.setup.last_step, step.setup.last_site = clock(), step.site
        if step.wrapped is not None:
            step.wrapped.forwards.clear()
        for each in (*step.passes, *step.gradient_passes):
            each.stepped, each.recording = True, None
        if release is not None:
            loop.updates.stepped[self] = clock()
            loop.count_private_step()
            for parameter in release.parameters:
                if parameter.grad is not None:
                    loop.flow.mark(parameter.grad, NOTHING, replace=True)

    def clear(self: Any, *args: Any, **kwargs: Any) -> Observer:
        yield
        note_cleared(loop, held_by(self))

    for kind in dict.fromkeys(family(DPOptimizer)):
        if "pre_step" in vars(kind):
            loop.around(kind, "pre_step", blind=True, explains=True)(pre_step)
        if "zero_grad" in vars(kind):
            loop.around(kind, "zero_grad", quiet=True)(clear)
        if "reduce_gradients" in vars(kind):
            loop.around(kind, "reduce_gradients", quiet=True)(_unobserved)

    for kind in (DPTensorFastGradientClipping, DPTensorFastGradientAdaptiveClipping):

        @loop.around(kind, "backward", quiet=True, explains=True)
        def backward(self: Any) -> Observer:
            yield from observe_backward(loop, [self.loss_per_sample], ghost=self)


def _unobserved(*args: Any, **kwargs: Any) -> Observer:
    yield


def _explain(loop: Loop, error: Exception) -> None:
    newest: dict[int, tuple[Any, Setup]] = {}
    for optimizer, setup in sorted(loop.models.setups.items(), key=lambda item: item[1].time):
        # An optimizer of an earlier round or phase is no longer in use.
        newest[id(next(iter(loop.models.wrappers_of(held_by(optimizer))), None))] = optimizer, setup
    for key, (optimizer, setup) in newest.items():
        if key != id(None) or not setup.releases:
            _examine(loop, optimizer, error)


def _examine(loop: Loop, optimizer: Any, error: Exception | None = None) -> Step:
    models, flow, site = loop.models, loop.flow, here()
    parameters = optimizer.params
    setup = models.setups.get(optimizer)
    if setup is None:
        setup = models.setups[optimizer] = Setup(site=Stack(), bounded=list(map(weakref.ref, parameters)))
    wrappers = models.wrappers_of(held_by(optimizer))
    if not wrappers and (newest := models.newest_wrapper()) is not None:
        wrappers = [newest]
    wrapper = wrappers[0] if wrappers else None
    wrapped = models.wrapped.get(wrapper) if wrappers else None
    ghost = is_ghost(wrapper)
    loop.use_engine("opacus-ghost" if ghost else "opacus")
    for mode in filter(None, [unmodelled_optimizer(optimizer), wrapped and wrapped.unmodelled]):
        loop.session.cannot_pass(
            f"Opacus's {mode} is not modelled, so only some checks were made", place_of(setup.site)
        )
    if wrapper is None:
        loop.session.cannot_pass(
            "the per-sample gradients come from no wrapper of Opacus's, so they were not checked",
            place_of(site),
        )

    rows = [tensor for parameter in parameters for tensor in rows_of(parameter)]
    gradient_passes = of_type(Pass, flow.labels(*(parameter.grad for parameter in parameters)))
    passes = gradient_passes if ghost else of_type(Pass, flow.labels(*rows))
    if not passes and wrapped is not None and wrapped.unmodelled:
        passes = gradient_passes
    edited = [
        (p, edit)
        for p in parameters
        if (edit := loop.writes.edits.get(p)) and passes and edit.time > passes[0].time
    ]
    root = None if wrapper is None else bare(wrapper)
    names = {id(p): name for name, p in root.named_parameters()} if edited and root is not None else {}
    step = Step(
        optimizer=optimizer,
        setup=setup,
        wrapper=wrapper,
        wrapped=wrapped,
        root=root,
        passes=passes,
        gradient_passes=gradient_passes,
        edits={names.get(id(p), "?"): edit for p, edit in edited},
        rows_edited=not all(map(loop.writes.is_untouched, rows)),
        ghost=ghost,
        site=site,
        error=error,
    )
    if root is not None:
        whole = root if len(wrappers) == 1 else nn.ModuleList(map(bare, wrappers))
        outline = outline_of(loop, innermost(optimizer), whole)
        if outline != setup.checked or error is not None:
            setup.checked = outline
            models.claim(wrapper)
            check_private_optimizer(loop, optimizer, whole)
    loop.emit(step)
    loop.model_checks.check(step, wrappers)
    return step


def _clip(loop: Loop, step: Step) -> Release | None:
    """Add the step's passes to those that await noise, and return the release if this step makes one."""
    optimizer, setup = step.optimizer, step.setup
    setup.clipped += [each for each in step.passes if not each.stepped]
    setup.widest_bound = max(setup.widest_bound, _bound_in_use(step))
    if optimizer._check_skip_next_step(pop_next=False):
        return None
    passes, parameters = setup.clipped, optimizer.params
    samples = of_type(Sample, {sample for each in passes for sample in each.samples})
    generator = None if isinstance(optimizer, DistributedPerLayerOptimizer) else optimizer.generator
    adds_noise = bool(parameters) and optimizer.noise_multiplier > 0 and not getattr(optimizer, "rank", 0)
    release = Release(
        setup=setup,
        owner=optimizer,
        parameters=parameters,
        samples=loop.samples.private_among(samples, setup),
        passes=passes,
        bound=setup.widest_bound,
        noise_multiplier=float(optimizer.noise_multiplier),
        noise=fingerprints.of_generator(generator, parameters[0].device) if adds_noise else None,
        generator=generator,
        step=step,
        site=step.site,
    )
    setup.clipped, setup.widest_bound = [], 0.0
    loop.release(release, optimizer)
    return release


def _bound_in_use(step: Step) -> float:
    optimizer = step.optimizer
    if step.ghost:
        return max((each.bound for each in step.passes), default=0.0) or float(step.wrapper.max_grad_norm)
    if hasattr(optimizer, "max_grad_norms"):
        return math.hypot(*map(float, optimizer.max_grad_norms[: len(optimizer.params)]))
    return float(optimizer.max_grad_norm)
