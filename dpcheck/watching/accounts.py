"""The releases that each accountant ought to hold."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dpcheck.tracing.sources import Stack
from dpcheck.watching import fingerprints
from dpcheck.watching.events import Counted, Release
from dpcheck.watching.journal import write_whole
from dpcheck.watching.labels import LOADED, TRAINED
from dpcheck.watching.records import Records
from dpcheck.watching.sites import here
from dpcheck.watching.tables import IdTable

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop

_MOST_DATASETS = 1024


@dataclass(frozen=True)
class Plan:
    """What the noise was calibrated for."""

    epsilon: float
    delta: float
    noise_multiplier: float
    rate: float
    steps: int
    site: Stack


@dataclass(eq=False)
class Account:
    owed: dict[Records, int] = field(default_factory=dict)
    has_counted: bool = False
    plan: Plan | None = None
    # The count at which epsilon is next computed, which is too slow for every step.
    next_estimate: int = 0
    # For samplers of unknown rate: the records drawn, and those that the counted rate would draw.
    rows: int = 0
    expected_rows: float = 0.0


@dataclass
class Asked:
    """The script's questions for epsilon, after its first release."""

    site: Stack | None = None
    accountant: Any = None
    # The most steps that an accountant then held.
    held: int = 0

    def note(self, held: int, accountant: Any) -> None:
        self.site, self.accountant = here(), accountant
        self.held = max(self.held, held)


class Accounts:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._accounts: IdTable[Account] = IdTable()
        self._spent: dict[Records, int] = {}
        self._untrained: dict[int, None] = {}
        self.plans: dict[float, Plan] = {}
        self.last_release: Release | None = None
        self.last_counted: Counted | None = None
        self.counted = 0
        self.asked = Asked()

    def continues(self, parameters: Sequence[Tensor]) -> bool:
        """Tell whether these weights, before an optimizer's first step, may hold earlier private steps."""
        flow = self._loop.flow
        self._read_finished_processes()
        marks = [(fingerprints.of_weights([p]), flow.labels(p)) for p in parameters]
        continues = bool(self._spent) and any(
            TRAINED in labels or (LOADED in labels and mark not in self._untrained) for mark, labels in marks
        )
        if not continues and len(self._untrained) < 64 * _MOST_DATASETS:
            self._untrained.update((mark, None) for mark, _ in marks)
        return continues

    def count(self, accountant: Any, held: int, noise_multiplier: float, rate: float, site: Stack) -> None:
        """An accountant is about to count the last release."""
        release = self.last_release
        if release is None:
            return
        account, records = self._accounts.setdefault(accountant, Account()), release.records
        account.plan = release.setup.plan or account.plan
        if records is not None and records not in account.owed:
            continues = release.setup.continues or release.setup.releases > 1
            earlier = [steps for other, steps in self._spent.items() if continues and other.overlaps(records)]
            account.owed[records] = max(earlier, default=0)
        self.last_counted = Counted(
            accountant=accountant,
            account=account,
            release=release,
            held=held,
            owed=account.owed[records] if records is not None else 0,
            noise_multiplier=noise_multiplier,
            rate=rate,
            site=site,
        )
        self._loop.emit(self.last_counted)

    def spend(self) -> None:
        """The accountant has counted it."""
        self.counted += 1
        counted = self.last_counted
        records = counted.release.records if counted else None
        if counted is not None and records is not None:
            counted.account.owed[records] = self._spent[records] = counted.owed + 1
            counted.account.has_counted = True
            for table in (counted.account.owed, self._spent):
                if len(table) > _MOST_DATASETS:
                    del table[next(iter(table))]

    def hand_on(self) -> None:
        """Leave this process's releases for a later one that resumes from its weights."""
        if self._spent:
            spent = [(records.keys.tolist(), steps) for records, steps in self._spent.items()]
            session = self._loop.session
            write_whole(session.folder / f"{session.journal.name}.spent", (spent, self._untrained))

    def _read_finished_processes(self) -> None:
        for path in sorted(self._loop.session.folder.glob("*.spent"), key=os.path.getmtime):
            spent, untrained = pickle.loads(path.read_bytes())
            self._untrained.update(untrained)
            for keys, steps in spent:
                records = self._loop.catalogue.from_keys(keys)
                self._spent[records] = max(steps, self._spent.get(records, 0))
