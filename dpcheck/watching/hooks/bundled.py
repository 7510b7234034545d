"""The bundled engine. It samples, clips and counts by itself, so only what lies around a step can break."""

from __future__ import annotations

import functools
from typing import Any

from dpcheck.watching import exchange
from dpcheck.watching.events import Release, Setup
from dpcheck.watching.labels import NOTHING, Sample
from dpcheck.watching.loop import Failed, Loop, Observer
from dpcheck.watching.models import held_by
from dpcheck.watching.optimizer_checks import check_private_optimizer
from dpcheck.watching.sites import here
from dpcheck.watching.tables import IdTable
from dpcheck_engine.training.private_training import PrivateTraining


def install(loop: Loop) -> None:
    session = loop.session
    setups: IdTable[Setup] = IdTable()
    seeds: IdTable[int] = IdTable()

    def explain(model: Any, optimizer: Any) -> None:
        if hasattr(model, "named_parameters") and hasattr(optimizer, "param_groups"):
            check_private_optimizer(loop, optimizer, model)

    @loop.around(PrivateTraining, "__init__", quiet=True)
    def build(self: Any, model: Any, optimizer: Any, dataset: Any, loss_fn: Any, **options: Any) -> Observer:
        loop.use_engine("dpcheck")
        if isinstance((yield), Failed):
            explain(model, optimizer)
            return
        records = loop.catalogue.of(dataset, holder=self)
        setups[self] = Setup(site=here(), records=records)
        loop.history.note(self, "built")
        loop.models.claim_for_bundled_engine(model)
        loop.raw_updates.declare_private(records)
        if options.get("seed") is not None:
            seeds[self] = options["seed"]

    @loop.around(PrivateTraining, "load")
    def load(self: Any, *args: Any, **kwargs: Any) -> Observer:
        yield
        loop.history.note(self, "loaded")

    @loop.around(PrivateTraining, "step", quiet=True)
    def step(self: Any) -> Observer:
        loop.use_engine("dpcheck")
        site, seed = here(), seeds.get(self)
        setup = setups.setdefault(self, Setup(site=site))
        if setup.records is None:
            session.assume("the training was built before watching began, so its records are not known")
        for parameter in held_by(self.optimizer):
            # The engine drops whatever gradient it finds.
            if parameter.grad is not None:
                loop.flow.mark(parameter.grad, NOTHING, replace=True)
        records, rate = setup.records, self.sample_rate
        release = Release(
            setup=setup,
            owner=self,
            parameters=[parameter for parameter in held_by(self.optimizer) if parameter.requires_grad],
            samples=[Sample(origin="loader", rows=0, records=records, site=setup.site, rate=rate)]
            if records
            else [],
            passes=[],
            noise_multiplier=self.noise_multiplier,
            noise=None if seed is None else hash((seed, exchange.rank(), self.steps)) % 2**63,
            site=site,
        )
        loop.release(release, self.optimizer)
        loop.accounts.count(self, self.steps, self.noise_multiplier, rate, site)
        loop.updates.before(self.optimizer)
        if isinstance((yield), Failed):
            explain(self.model, self.optimizer)
            return
        loop.accounts.spend()
        loop.count_private_step()
        loop.updates.after(self.optimizer)

    observed = PrivateTraining.step

    @functools.wraps(observed)
    def step_and_stop(self: Any) -> None:
        observed(self)
        if session.listening:
            session.stop_if_done()

    session.patches.replace(PrivateTraining, "step", step_and_stop)
