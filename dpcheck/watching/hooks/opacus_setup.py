"""How a script sets Opacus up: wrappers, optimizers, samplers, accountants and schedulers."""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import opacus
import opacus.schedulers
from opacus.accountants import IAccountant
from opacus.accountants import utils as calibration
from opacus.data_loader import DPDataLoader
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.grad_sample.grad_sample_module import GradSampleHooks
from opacus.grad_sample.grad_sample_module_fast_gradient_clipping import GradSampleHooksFastGradientClipping
from opacus.grad_sample.gsm_base import AbstractGradSampleHooks, AbstractGradSampleModule
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from opacus.optimizers.ddp_perlayeroptimizer import DistributedPerLayerOptimizer
from opacus.utils import uniform_sampler
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

from dpcheck.tracing.sources import Stack
from dpcheck.watching import fingerprints
from dpcheck.watching.accounts import Plan
from dpcheck.watching.events import (
    BoundSet,
    CriterionRefused,
    Drawn,
    LoaderReplaced,
    Refused,
    Resized,
    Setup,
    Skipped,
)
from dpcheck.watching.flow import tensors_among
from dpcheck.watching.history import Deed
from dpcheck.watching.hooks.torch_optimizers import follow_scheduler, note_cleared
from dpcheck.watching.loop import Failed, Loop, Observer
from dpcheck.watching.models import bare, is_ghost
from dpcheck.watching.modes import unmodelled_wrapper
from dpcheck.watching.optimizer_checks import check_private_optimizer
from dpcheck.watching.sites import here

_SETTINGS: dict[str, Deed] = {
    "max_grad_norm": "bound set",
    "max_grad_norms": "bound set",
    "noise_multiplier": "noise set",
    "step_hook": "hook set",
}
_MOST_PLANS = 256


def install(loop: Loop) -> None:
    _follow_wrappers(loop)
    _follow_optimizers(loop)
    _follow_engine(loop)
    _follow_samplers(loop)
    _follow_accountants(loop)
    follow_scheduler(loop, opacus.schedulers._GradClipScheduler, "bound", lambda optimizer: optimizer)
    follow_scheduler(loop, opacus.schedulers._NoiseScheduler, "noise", lambda optimizer: optimizer)
    if not loop.session.is_whole_process:
        # An earlier cell of a notebook may have wrapped the model.
        kinds = set(family(AbstractGradSampleHooks))
        for found in [each for each in gc.get_objects() if type(each) in kinds]:
            is_hooked = not isinstance(found, GradSampleHooks) or "autograd_grad_sample_hooks" in vars(found)
            if is_hooked and "loss_reduction" in vars(found):
                _adopt(loop, found, Stack())


def family(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(member for child in children for member in family(child))]


def _adopt(loop: Loop, wrapper: Any, site: Stack) -> None:
    parameters = bare(wrapper).parameters()
    hooked = [
        p for p in parameters if hasattr(p, "_forward_counter") and (p.requires_grad or not site.frames)
    ]
    loop.models.wrap(wrapper, site, unmodelled_wrapper(wrapper), hooked)


def _follow_wrappers(loop: Loop) -> None:
    for kind, name in ((AbstractGradSampleHooks, "__init__"), (GradSampleHooks, "add_hooks")):

        @loop.around(kind, name, blind=True)
        def wrap(self: Any, *args: Any, **kwargs: Any) -> Observer:
            if not isinstance((yield), Failed):
                loop.use_engine("opacus-ghost" if is_ghost(self) else "opacus")
                _adopt(loop, self, here())

    @loop.around(GradSampleHooks, "__init__")
    def refuse(self: Any, m: Any, **options: Any) -> Observer:
        if isinstance((yield), Failed):
            loop.model_checks.explain_refusal(bare(m))

    for kind, name in ((AbstractGradSampleHooks, "cleanup"), (GradSampleHooks, "remove_hooks")):

        @loop.around(kind, name)
        def unwrap(self: Any) -> Observer:
            loop.model_checks.finish()
            yield
            loop.models.unwrap(self)

    loop.note_calls(GradSampleHooks, "disable_hooks", "toggled")

    @loop.around(AbstractGradSampleModule, "zero_grad", quiet=True)
    def clear(self: Any, *args: Any, **kwargs: Any) -> Observer:
        yield
        note_cleared(loop, list(self.parameters()))

    @loop.around(DifferentiallyPrivateDistributedDataParallel, "__init__", blind=True)
    def replicate(self: Any, model: Any) -> Observer:
        yield
        loop.history.note(bare(model), "replicated")


def _follow_optimizers(loop: Loop) -> None:
    session = loop.session

    @loop.around(DPOptimizer, "__init__", blind=True)
    def build(self: Any, *args: Any, **kwargs: Any) -> Observer:
        if not isinstance((yield), Failed):
            loop.use_engine(session.journal.engine or "opacus")
            plan = loop.accounts.plans.get(self.noise_multiplier)
            loop.models.setups[self] = Setup(
                site=here(), plan=plan, bounded=list(map(weakref.ref, self.params))
            )
            loop.history.note(self, "built")
            loop.history.note(self.original_optimizer, "wrapped")

    for kind in (DPPerLayerOptimizer, DistributedPerLayerOptimizer):

        @loop.around(kind, "__init__", blind=True)
        def deal_bounds(self: Any, optimizer: Any, **options: Any) -> Observer:
            if isinstance((yield), Failed):
                loop.emit(Refused(optimizer, options.get("max_grad_norm"), here()))

    for kind in (DPOptimizer, GradSampleHooksFastGradientClipping):

        def set_attribute(self: Any, name: str, value: Any, kind: Any = kind) -> None:
            if name in _SETTINGS and name in vars(self) and session.listening:
                with session.observing():
                    loop.history.note(self, _SETTINGS[name])
                    if _SETTINGS[name] == "bound set":
                        labels = loop.flow.labels(*tensors_among([value]))
                        loop.emit(BoundSet(loop.samples.raw_in(labels), here()))
            elif name == "expected_batch_size" and name in vars(self) and session.listening:
                with session.observing():
                    sample = loop.samples.latest.delivered
                    if sample and sample.rate is not None and vars(self)[name] != value == sample.rows:
                        loop.emit(Resized(sample, here()))
            super(kind, self).__setattr__(name, value)

        session.patches.replace(kind, "__setattr__", set_attribute)


def _follow_engine(loop: Loop) -> None:
    @loop.around(opacus.PrivacyEngine, "make_private", blind=True)
    def make_private(self: Any, *, module: Any, optimizer: Any, data_loader: Any, **options: Any) -> Observer:
        loop.use_engine(loop.session.journal.engine or "opacus")
        result = yield
        if isinstance(result, Failed):
            if hasattr(module, "named_parameters") and hasattr(optimizer, "param_groups"):
                check_private_optimizer(loop, optimizer, bare(module))
                loop.model_checks.explain_refusal(bare(module))
            return
        setup = loop.models.setups.get(result[1])
        if setup is not None:
            setup.was_attached = True
            setup.records = loop.catalogue.of(data_loader.dataset, holder=data_loader)
            loop.raw_updates.declare_private(setup.records)

    @loop.around(DPLossFastGradientClipping, "__init__")
    def wrap_criterion(
        self: Any, module: Any, optimizer: Any, criterion: Any, loss_reduction: str = "mean"
    ) -> Observer:
        differs = getattr(criterion, "reduction", loss_reduction) != loss_reduction
        if isinstance((yield), Failed) and differs:
            loop.emit(CriterionRefused(criterion, loss_reduction, here()))

    @loop.around(DPDataLoader, "from_data_loader", blind=True)
    def replace_loader(
        kind: type, data_loader: Any, *, distributed: bool = False, **options: Any
    ) -> Observer:
        result = yield
        if not isinstance(result, Failed):
            loop.emit(LoaderReplaced(data_loader, distributed, here()))
            # The script's own loader is where it chose a generator.
            loop.history.note(result.batch_sampler, "replaced", loop.history.site("built", data_loader))

    @loop.around(calibration, "get_noise_multiplier", quiet=True)
    def calibrate(
        *, target_epsilon: float, target_delta: float, sample_rate: float, **options: Any
    ) -> Observer:
        noise, plans = (yield), loop.accounts.plans
        if not isinstance(noise, Failed):
            steps = options.get("steps") or round(options["epochs"] / sample_rate)
            plans[noise] = Plan(target_epsilon, target_delta, noise, sample_rate, steps, here())
            if len(plans) > _MOST_PLANS:
                del plans[next(iter(plans))]

    loop.session.patches.replace(
        sys.modules["opacus.privacy_engine"], "get_noise_multiplier", calibration.get_noise_multiplier
    )


def _follow_samplers(loop: Loop) -> None:
    session, numbers = loop.session, itertools.count(1)

    def watched(original: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        @functools.wraps(original)
        def draws(self: Any) -> Iterator[Any]:
            batches, state = original(self), None
            for count in itertools.count():
                if session.listening:
                    with session.observing():
                        state = fingerprints.of_generator(self.generator)
                with loop.flow.blinded():
                    indices = next(batches, None)
                if session.listening:
                    with session.observing():
                        announce(self, indices, state, count)
                if indices is None:
                    return
                yield indices

        return draws

    def announce(sampler: Any, indices: Any, state: int | None, count: int) -> None:
        built = loop.history.site("built", sampler)
        if indices is None:
            if count < len(sampler):
                loop.emit(Skipped(None, built))
            return
        replaced = loop.history.site("replaced", sampler)
        drawn = Drawn(
            state,
            sampler.generator,
            next(numbers),
            count == 0,
            hasattr(sampler, "num_replicas"),
            built,
            replaced,
        )
        loop.samples.latest.draw = sampler.sample_rate, len(indices), drawn
        loop.emit(drawn)

    for name in ("UniformWithReplacementSampler", "DistributedUniformWithReplacementSampler"):
        kind = getattr(uniform_sampler, name)
        loop.note_calls(kind, "__init__", "built")
        session.patches.replace(kind, "__iter__", watched(kind.__iter__))


def steps_held_by(accountant: Any) -> int:
    return sum(steps for *_, steps in accountant.history)


def _follow_accountants(loop: Loop) -> None:
    accounts = loop.accounts
    loop.note_calls(IAccountant, "__init__", "built")
    loop.note_calls(IAccountant, "load_state_dict", "loaded")

    def follow(kind: type) -> None:
        if "step" in vars(kind):

            @loop.around(kind, "step", quiet=True)
            def step(self: Any, *, noise_multiplier: float, sample_rate: float) -> Observer:
                accounts.count(self, steps_held_by(self), noise_multiplier, sample_rate, here())
                yield
                accounts.spend()

        if "get_epsilon" in vars(kind):

            @loop.around(kind, "get_epsilon", quiet=True)
            def ask(self: Any, *args: Any, **kwargs: Any) -> Observer:
                if accounts.last_release is not None:
                    accounts.asked.note(steps_held_by(self), self)
                yield

    for kind in family(IAccountant)[1:]:
        follow(kind)

    def follow_subclass(kind: type, **options: Any) -> None:
        super(IAccountant, kind).__init_subclass__(**options)
        follow(kind)

    loop.session.patches.replace(IAccountant, "__init_subclass__", classmethod(follow_subclass))
