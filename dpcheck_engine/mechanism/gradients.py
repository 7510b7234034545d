"""The clipped sum: the public function, and the accumulation over several physical batches behind it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dpcheck_engine._base import internals
from dpcheck_engine._base.batch import Batch
from dpcheck_engine._base.errors import LoopFallbackWarning, StateLeakError, listed
from dpcheck_engine._base.source import at, source_of, warn
from dpcheck_engine._core.bounds import Bounds, parse_bounds
from dpcheck_engine._core.clipping import sum_dtype
from dpcheck_engine._core.data_free import DataFree
from dpcheck_engine._core.logs import Logs
from dpcheck_engine._core.loop import Loop
from dpcheck_engine._core.problem import Leak, LossFn, Problem
from dpcheck_engine._core.signals import handlers_deferred
from dpcheck_engine._penalty.search import Search
from dpcheck_engine.mechanism.self_test import require_working_torch

Path = Literal["vectorised", "loop"]


@dataclass(frozen=True, kw_only=True, eq=False)
class ClippedGradients:
    """The result of `clipped_gradients`.

    The guarantee covers `sums` and `penalty`. Every other field shows the data as it is.

    Attributes:
        sums: For every trainable parameter, by name, the sum of the samples' clipped gradients, in
            float32 or better.
        penalty: For each parameter that has one, the gradient of the loss's data-free terms, once
            and unclipped.
        norms: Each sample's gradient norm before clipping, without the penalty. NaN where the
            sample is not finite.
        losses: Each sample's loss as a batch of one, penalty included. For debugging only.
        extras: What the loss returned beside itself, joined over the samples along the first axis.
        clipped: How many samples were over a bound.
        non_finite: How many samples had a NaN or infinite loss or gradient, and so added nothing.
        path: "loop" where samples ran one at a time.
        reason: Why they had to, with `file:line`. None on the path that was asked for.
        source: That file and line, where there is one.
    """

    sums: dict[str, Tensor] = field(repr=False)
    penalty: dict[str, Tensor] = field(repr=False)
    norms: Tensor = field(repr=False)
    losses: Tensor = field(repr=False)
    extras: Any = field(default=None, repr=False)
    clipped: int = 0
    non_finite: int
    path: Path
    reason: str | None
    source: tuple[str, int] | None


def clipped_gradients(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn,
    *,
    max_grad_norm: float | Mapping[str, float],
    path: Path = "vectorised",
) -> ClippedGradients:
    """Clip each sample's gradient, and add them up.

    A sample's gradient is that of `loss_fn(model, batch)` on a batch that holds that sample alone,
    less the terms that read no data. Adding or removing one sample moves `sums + penalty` by at most
    the bound, for any loss that returns and that reads records only from its batch. Exceptions,
    warnings and timing are outside that guarantee. No noise is added, and `.grad` is left alone.

    Args:
        model: Any module. Writes to its state that read no data, such as a counter, happen once.
        batch: Tensors and lists with one entry for each sample along their first axis, in any
            nesting of tuples, lists, mappings and dataclasses.
        loss_fn: Returns one number for a model and a batch, or that and extras. It is called several
            times, on synthetic batches too, and its own state is treated as the model's is.
        max_grad_norm: One bound on the whole gradient, or bounds by parameter or module name that
            cover each trainable parameter once.
        path: "loop" runs each sample alone by plain autograd, and never imports the vectorised pass.

    Raises:
        StateLeakError: The model or the loss writes data into its state.

    Warns:
        LoopFallbackWarning: Samples had to run one at a time.
    """
    bounds, example = parse_bounds(model, max_grad_norm), Batch(batch)
    check_path(path)
    require_working_torch(accumulate, path)

    def vet(data_free: DataFree) -> None:
        # `np.array([])` is float64, whatever the field holds in other batches.
        if not example.size and not data_free.known:
            raise ValueError(
                "the batch is empty, and loss_fn rejects a sample of its shapes and dtypes "
                f"({data_free.failure}), so the penalty is unknown. "
                "Make the empty batch by slicing a full one, as in `x[:0]`."
            )

    return accumulate(model, [batch], loss_fn, bounds=bounds, search=Search([example]), path=path, vet=vet)


def accumulate(
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: LossFn,
    *,
    bounds: Bounds,
    search: Search,
    path: Path = "vectorised",
    key: bytes | None = None,
    records: object = None,
    vet: Callable[[DataFree], None] = lambda data_free: None,
    regroup: Callable[[Problem, Iterator[Batch]], Iterator[Batch]] | None = None,
) -> ClippedGradients:
    """Run any number of physical batches as one, with the penalty and the data-free writes taken once.

    The guarantee needs a `search` that does not depend on which records were drawn. With a `key`, all
    random numbers come from it. `records` is the dataset, which is no state even if the loss can reach it.
    `vet` may refuse the data-free part, before any batch is read. `regroup` may change how rows are batched.
    """
    check_path(path)
    logs = Logs(model)
    with handlers_deferred(), logs.hidden(), Problem.of(model, loss_fn, key, records) as problem:
        if changed := bounds.group.keys() ^ problem.parameters.keys():
            raise ValueError(
                f"requires_grad changed after the bounds were parsed, for {', '.join(sorted(changed))}"
            )
        try:
            data_free = search.run(problem)
            problem.check_iterators()
            vet(data_free)
            logs.adopt(problem.state, data_free)
            if path == "loop":
                samples = Loop(problem, data_free, bounds, logs)
            else:
                from dpcheck_engine._fast.trial import checked_schedule

                samples = checked_schedule(problem, data_free, bounds, logs, search.pair)
            read = map(Batch, problem.read(batches))
            for batch in regroup(problem, read) if regroup else read:
                samples.run(batch)
            problem.check_iterators()
            search.look_for_hidden_state(logs)
        except Leak as leak:
            from dpcheck_engine._core.locating import line_that_writes

            search.forget()
            source = line_that_writes(problem, leak.slots, leak.batches)
            raise StateLeakError({slot.name for slot in leak.slots}, source) from None
        _warn_of(samples)
        problem.randomness.finish(keeps_a_draw=not data_free.unsteady.isdisjoint(data_free.writes))
        with torch.no_grad(), internals.no_autocast():
            for write in data_free.writes.values():
                write.apply()
    return _result(samples, path)


def check_path(path: Any) -> None:
    if path not in ("vectorised", "loop"):
        raise ValueError(f'path must be "vectorised" or "loop", not {path!r}')


def _warn_of(samples: Loop) -> None:
    problem, logs = samples.problem, samples.logs
    if samples.reason:
        warn(f"samples ran one at a time: {samples.reason}", LoopFallbackWarning)
    if samples.missed:
        warn(
            f"loss_fn rejected every synthetic batch ({samples.data_free.failure}), so terms that read no "
            "data were clipped with each sample, and writes to the model's state were not kept"
        )
    if (name := problem.state.reach.cut_short_at) and "too many" not in logs.warned:
        logs.warned.add("too many")
        warn(
            f"the loss can reach more objects than are searched for state, in `{name.partition('.')[0]}`. "
            "Reading them is fine, though it slows each step. Changing them is outside the guarantee."
        )
    if problem.unfrozen:
        warn(
            f"loss_fn{at(source_of([], problem.loss_fn))} unfreezes {listed(problem.unfrozen)}, which is "
            "undone, so they are not trained. Call requires_grad_(True) between steps."
        )
    if logs.lost:
        from dpcheck_engine._core.locating import line_that_writes

        names = {slot.name for slot in logs.lost}
        logs.warned |= names
        source = line_that_writes(problem, set(logs.lost), logs.lost.values())
        warn(
            f"what the samples write into {listed(names)}{at(source)} is not kept, so that no record can "
            "reach another through it. To log values, return them as `loss, extras`, and read each sample's "
            "from `training.not_private.extras` or the result's `extras`."
        )


def _result(samples: Loop, path: Path) -> ClippedGradients:
    like = next(iter(samples.problem.parameters.values()))
    dtype = sum_dtype(like.real.dtype)
    norms = torch.tensor(samples.norms, dtype=torch.float64, device="cpu")
    return ClippedGradients(
        sums=samples.totals.sums(),
        penalty={
            name: grad.detach().to(sum_dtype(grad.dtype), memory_format=torch.contiguous_format, copy=True)
            for name, grad in samples.data_free.penalty.items()
        },
        norms=norms.to(dtype).to(like.device),
        losses=torch.tensor(samples.losses, dtype=torch.float64, device="cpu").to(dtype).to(like.device),
        extras=samples.extras.joined(len(norms)) if len(norms) else samples.data_free.extras,
        clipped=samples.totals.clipped,
        non_finite=int(norms.isnan().sum()),
        path="loop" if samples.reason else path,
        reason=samples.reason,
        source=samples.source,
    )
