"""The bundled engine. It samples, clips and counts by itself, so only what surrounds a release can break."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dpcheck.watching import exchange
from dpcheck.watching.events import Release, Setup
from dpcheck.watching.labels import NOTHING, Sample
from dpcheck.watching.loop import Loop
from dpcheck.watching.models import held_by
from dpcheck.watching.optimizer_checks import check_private_optimizer
from dpcheck.watching.sites import here
from dpcheck.watching.tables import IdTable
from dpcheck_engine._base.events import Event, listeners


def install(loop: Loop) -> None:
    listener = _Listener(loop)
    listeners.append(listener.hear)
    loop.session.patches.undo.callback(listeners.remove, listener.hear)


class _Listener:
    """The optimizer's step is the script's own, and is followed as any other is."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._setups: IdTable[Setup] = IdTable()

    @contextlib.contextmanager
    def hear(self, event: Event) -> Iterator[None]:
        loop, session = self._loop, self._loop.session
        if not session.listening:
            yield
            return
        if event.kind == "release":
            session.stop_if_done()  # For a script that applies the gradients without a torch optimizer.
        with session.observing():
            loop.use_engine("dpcheck")
            if event.kind == "release":
                self._before_release(event)
        try:
            session.thread.quiet += 1
            try:
                with loop.flow.blinded():
                    yield
            finally:
                session.thread.quiet -= 1
        except Exception:
            with session.observing():
                if hasattr(event.model, "named_parameters") and hasattr(event.optimizer, "param_groups"):
                    check_private_optimizer(loop, event.optimizer, event.model)
            raise
        with session.observing():
            self._after(event)

    def _before_release(self, event: Event) -> None:
        loop, gradients, site = self._loop, event.gradients, here()
        setup = self._setups.setdefault(gradients, Setup(site=site))
        if setup.records is None:
            loop.session.assume("the training was built before watching began, so its records are not known")
        for parameter in held_by(event.optimizer):
            # The engine drops whatever gradient it finds.
            if parameter.grad is not None:
                loop.flow.mark(parameter.grad, NOTHING, replace=True)
        records, rate = setup.records, gradients.sample_rate
        release = Release(
            setup=setup,
            owner=gradients,
            parameters=[parameter for parameter in held_by(event.optimizer) if parameter.requires_grad],
            samples=[Sample(origin="loader", rows=0, records=records, site=setup.site, rate=rate)]
            if records
            else [],
            passes=[],
            noise_multiplier=gradients.noise_multiplier,
            noise=None
            if event.seed is None
            else hash((event.seed, exchange.rank(), gradients.steps)) % 2**63,
            site=site,
        )
        loop.release(release, event.optimizer)
        loop.accounts.count(gradients, gradients.steps, gradients.noise_multiplier, rate, site)

    def _after(self, event: Event) -> None:
        loop = self._loop
        if event.kind == "setup":
            records = loop.catalogue.of(event.dataset, holder=event.gradients)
            self._setups[event.gradients] = Setup(site=here(), records=records)
            loop.history.note(event.gradients, "built")
            loop.models.claim_for_bundled_engine(event.model)
            loop.raw_updates.declare_private(records)
        elif event.kind == "load":
            loop.history.note(event.gradients, "loaded")
        elif event.kind == "release":
            loop.accounts.spend()
            loop.count_private_step()
