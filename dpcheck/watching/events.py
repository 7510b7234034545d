"""What the hooks tell the rules. Nothing here imports torch."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dpcheck.tracing.sources import Stack
from dpcheck.watching.labels import Pass, RawUpdate, Sample, Stint, clock

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dpcheck.watching.accounts import Account, Plan
    from dpcheck.watching.models import Wrapped
    from dpcheck.watching.records import Records


@dataclass(eq=False, kw_only=True)
class Setup:
    """What is remembered about one private optimizer."""

    site: Stack
    time: int = field(default_factory=clock)
    # The records that it was made for, and the loader that it was given, if it was told.
    records: Records | None = None
    plan: Plan | None = None
    # For per-layer clipping: the parameters as the bounds were first dealt out to them.
    bounded: list[weakref.ref[Any]] = field(default_factory=list)
    releases: int = 0
    last_step: int = 0
    last_site: Stack | None = None
    # `make_private` gave it an accountant.
    was_attached: bool = False
    # Its first step started from weights that are not known to be untrained.
    continues: bool = False
    # The passes that have been clipped since the last release, and the largest bound among them.
    clipped: list[Pass] = field(default_factory=list)
    widest_bound: float = 0.0
    has_proper_sample: bool = False
    stray: Sample | None = None
    # What the optimizer looked like when it was last checked.
    checked: int = 0


@dataclass(frozen=True)
class Edit:
    """The script changed a gradient that awaited its private step."""

    site: Stack
    time: int
    only_masks: bool


@dataclass(frozen=True)
class Refused:
    """Opacus raised an error on being given this model and optimizer."""

    optimizer: Any
    bounds: Any
    site: Stack


@dataclass(frozen=True)
class CriterionRefused:
    """Opacus raised an error on being given a ghost criterion with another reduction than was declared."""

    criterion: Any
    declared: str
    site: Stack


@dataclass(frozen=True)
class Resized:
    """The script sets the optimizer's expected batch size to the size of this sample."""

    sample: Sample
    site: Stack


@dataclass(frozen=True)
class LoaderReplaced:
    loader: Any
    distributed: bool
    site: Stack


@dataclass(frozen=True)
class Drawn:
    """A Poisson sampler is about to draw."""

    state: int | None
    generator: Any
    number: int
    starts_epoch: bool
    # It draws from this rank's share only.
    is_shared_out: bool
    sampler_built: Stack | None
    loader_built: Stack | None


@dataclass(frozen=True)
class Skipped:
    """A Poisson sample will not get its step. `sample` is missing if the sampler never handed it out."""

    sample: Sample | None
    site: Stack | None


@dataclass(frozen=True)
class Wiped:
    """`by` starts, and the gradient of `earlier` is gone without having had a step."""

    earlier: Pass
    by: Pass
    # The script called `zero_grad` there. Otherwise Opacus's ghost criterion did.
    cleared: Stack | None


@dataclass(frozen=True, kw_only=True)
class Step:
    """An Opacus optimizer is about to clip, or the script has just failed with `error` before it could."""

    optimizer: Any
    setup: Setup
    wrapper: Any
    wrapped: Wrapped | None
    root: nn.Module | None
    # Those whose gradients it will clip, and all that have added to `.grad`.
    passes: list[Pass]
    gradient_passes: list[Pass]
    edits: dict[str, Edit]
    # The script has changed the per-sample gradients themselves.
    rows_edited: bool
    ghost: bool
    site: Stack
    error: BaseException | None = None

    @cached_property
    def named(self) -> dict[str, Tensor]:
        return dict(self.root.named_parameters()) if self.root is not None else {}

    @cached_property
    def trained(self) -> dict[str, Tensor]:
        """The optimizer's trainable parameters that are the model's too, in the optimizer's order."""
        names = {id(parameter): name for name, parameter in self.named.items()}
        return {names[id(p)]: p for p in self.optimizer.params if id(p) in names}

    @cached_property
    def unhooked(self) -> dict[str, Tensor]:
        """Trainable parameters that Opacus did not find so when it wrapped the model."""
        if self.wrapped is None:
            return {}
        return {n: p for n, p in self.named.items() if p.requires_grad and p not in self.wrapped.trainable}

    @cached_property
    def frozen(self) -> dict[str, Tensor]:
        if self.wrapped is None:
            return {}
        return {n: p for n, p in self.named.items() if not p.requires_grad and p in self.wrapped.trainable}

    def failed_in(self, *functions: str) -> bool:
        frames = Stack.of_error(self.error).frames if self.error else ()
        return any(frame.code.co_name in functions and frame.author == "library" for frame in frames)


@dataclass(frozen=True, kw_only=True)
class Release:
    """A noised gradient is about to be made."""

    setup: Setup
    # The engine's own object: an Opacus optimizer, or the bundled training.
    owner: Any
    parameters: list[Tensor]
    # The samples of the private records in it.
    samples: list[Sample]
    passes: list[Pass]
    # The most that clipping let one row add.
    bound: float = 0.0
    noise_multiplier: float
    # The state of the noise's source, if this process adds noise and that can repeat.
    noise: int | None
    generator: Any = None
    # Only Opacus has these ways to go wrong.
    step: Step | None = None
    site: Stack

    @property
    def records(self) -> Records | None:
        return self.samples[0].records if self.samples else self.setup.records


@dataclass(frozen=True, kw_only=True)
class Counted:
    """An accountant is about to count the last release."""

    accountant: Any
    account: Account
    release: Release
    # The steps that it holds, and the releases from these records that the weights have been through.
    held: int
    owed: int
    noise_multiplier: float
    rate: float
    site: Stack


@dataclass(frozen=True)
class Unprotected:
    """Weights were moved by records that are, or have turned out to be, private."""

    update: RawUpdate
    # Where they, or the optimizer's state, entered private training afterwards.
    entered: Stack | None = None


@dataclass(frozen=True)
class BoundSet:
    """The script gives a private optimizer or model a new clipping bound."""

    # The private samples that the value is computed from, if it is a tensor.
    samples: list[Sample]
    site: Stack


@dataclass(frozen=True, kw_only=True)
class Update:
    """An optimizer is about to step from state that an earlier stint on other records left."""

    optimizer: Any
    earlier: Stint
    sample: Sample
    private: bool
    # The weights are not those that the earlier stint left.
    new_weights: bool
    overwritten: Stack | None
    site: Stack


@dataclass(frozen=True)
class FrozenMoved:
    parameters: dict[str, Tensor]
    site: Stack


@dataclass(frozen=True, kw_only=True)
class Scheduled:
    """A scheduler steps for an optimizer that has been idle, while `active` has stepped in its place."""

    scheduler: Any
    active: Any
    site: Stack


@dataclass(frozen=True)
class End:
    # The script ran to its end, rather than crashing or being stopped.
    complete: bool


@dataclass
class Sizes:
    """The sizes of the samples whose sampler is not one that dpcheck knows."""

    counts: Counter[int] = field(default_factory=Counter)
    last: Sample | None = None
