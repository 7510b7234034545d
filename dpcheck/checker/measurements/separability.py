"""Is the batch's gradient the declared reduction of its samples' own? If not, in what way?"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from dpcheck.checker.analysis.runs import Run
from dpcheck.checker.measurements.one_sample_loop import LoopGradients, clipped_sum, run_loop
from dpcheck.checker.running.failures import Failure
from dpcheck.checker.running.gradients import Gap, Gradients, gap_between
from dpcheck.checker.running.runner import Runner
from dpcheck.tracing.batches import Batch

# Below this, float32 has shown that nothing is wrong. Above the second, a gap needs explaining.
_CLEAR, _BLATANT = 5e-4, 0.1

Precision = Callable[[], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class Separability:
    run: Run
    loop: LoopGradients | None = None
    # How the loss failed on a sample alone.
    alone: Failure | None = None
    # The batch's gradient against the loop's, where they differ.
    gap: Gap | None = None
    # Changing some samples changes what the others contribute.
    interacts: bool = False
    # Where repeating a batch does not scale its gradient as declared: the factor for a doubling, over
    # the declared one.
    growth: float | None = None
    # Repeating the batch changes nothing but the gradient's length.
    growth_is_uniform: bool = False
    # The samples had the same randomness alone as together.
    repeatable: bool = True
    # A term that reads no data is scaled by the size of the batch.
    penalty_scales: bool = False

    @property
    def coupled(self) -> bool:
        return self.interacts or (self.gap is not None and self.repeatable and self.growth is None)

    @property
    def is_put_down_to_chance(self) -> bool:
        return self.gap is not None and not self.repeatable and self.faultless

    @property
    def faultless(self) -> bool:
        return not self.coupled and self.growth is None


def measure_separability(runner: Runner, run: Run, *, mean: bool, weigh: bool) -> Separability:
    native = Separability(run, *_against_loop(runner, run, run.gradient, mean, weigh=weigh))
    if run.casts_to_half and not runner.has_half_weights:
        # Autocast's rounding would pass for a fault.
        found = _with_more_bits(runner, run.gradient, native, mean, runner.without_autocast)
        if found is not None:
            return found
    return _settle(runner, run.gradient, native, mean)


def _settle(runner: Runner, whole: Gradients, native: Separability, mean: bool) -> Separability:
    """Judge in the parameters' own precision, and again in float64 wherever that leaves a doubt."""
    run, gap, suspected = native.run, native.gap, native.run.coupling.is_suspect
    if gap is not None and gap.worst < _CLEAR and not suspected:
        return Separability(run, native.loop)
    if gap is None or (gap.worst > _BLATANT and not runner.has_half_weights):
        found = _diagnose(runner, run, whole, native, mean)
        # A deep network can make a blatant gap of TF32's rounding alone, so the graph must agree.
        if found.coupled == suspected or (found.coupled and gap is None):
            return found
    if runner.rounding > 1e-5 and (wide := _with_more_bits(runner, whole, native, mean, runner.in_float64)):
        return wide
    return _diagnose(runner, run, whole, native, mean)


def _with_more_bits(
    runner: Runner, whole: Gradients, native: Separability, mean: bool, widened: Precision
) -> Separability | None:
    """Judge again, or return None for a model that runs only in its own precision."""
    run = native.run
    with contextlib.suppress(Exception):
        with widened():
            wide = runner.gradient(run.batch)
            _, _, gap = _against_loop(runner, run, wide, mean, weigh=False)
            if (gap is None) != (native.gap is None):
                return None
            seen = replace(native, gap=gap)
            found = (
                _diagnose(runner, run, wide, seen, mean) if runner.wide else _settle(runner, wide, seen, mean)
            )
        if (lost := _lost(native, seen)) > _BLATANT and (
            _mixes(runner, whole, native, seen)
            or lost > 3 * max(_BLATANT, _drift(runner, run.batch, widened))
        ):
            return _diagnose(runner, run, whole, native, mean)
        return found
    return None


def _lost(native: Separability, seen: Separability) -> float:
    """Return the largest gap that more bits remove, as where a value underflows beside another sample's."""
    if native.gap is None or seen.gap is None:
        return 0.0
    after = seen.gap.by_name
    return max((gap - 2 * after.get(name, 0.0) for name, gap in native.gap.by_name.items()), default=0.0)


def _mixes(runner: Runner, whole: Gradients, native: Separability, seen: Separability) -> bool:
    before, after = (each.gap.overall if each.gap else 0.0 for each in (native, seen))
    return native.run.suspects_coupling and (
        before - after > _BLATANT * max(1.0, after) or _interacts(runner, native.run.batch, whole, _BLATANT)
    )


def _drift(runner: Runner, batch: Batch, widened: Precision) -> float:
    """Measure how far rounding moves this model's gradients, where no sample meets another or chance."""
    with widened():
        exact, _ = clipped_sum(runner, batch, math.inf, {})
    return gap_between(clipped_sum(runner, batch, math.inf, {})[0], exact).worst


def _against_loop(
    runner: Runner, run: Run, whole: Gradients, mean: bool, weigh: bool
) -> tuple[LoopGradients | None, Failure | None, Gap | None]:
    try:
        loop = run_loop(runner, run.batch, mean=mean, penalty=run.penalty, weigh=weigh)
    except (Exception, SystemExit) as error:
        return None, Failure.of(error, run.batch), None
    return LoopGradients(Gradients({}), loop.weighted, loop.lengths), None, gap_between(whole, loop.expected)


def _diagnose(runner: Runner, run: Run, whole: Gradients, seen: Separability, mean: bool) -> Separability:
    if seen.gap is not None and seen.gap.worst <= runner.rounding:
        return Separability(run, seen.loop)
    growth, uniform = _growth(runner, run, mean)
    if not uniform and all(averaged == mean for averaged in run.coupling.sums.values()):
        # Neither the numbers nor the graph show a wrong reduction: the repeats changed something else.
        growth = None
    repeatable = runner.repeatable(run.batch)
    if growth is not None and not repeatable and not any(abs(growth / wrong - 1) < 0.2 for wrong in (0.5, 2)):
        growth = None
    # A gap that neither scale nor randomness explains needs no second proof.
    proven = seen.gap is not None and repeatable and growth is None and not run.penalty.by_name
    interacts = not proven and _interacts(runner, run.batch, whole, runner.rounding / 4)
    if seen.gap and run.penalty.by_name and not interacts and growth is None and repeatable:
        return Separability(run, seen.loop, penalty_scales=True)
    return Separability(run, seen.loop, seen.alone, seen.gap, interacts, growth, uniform, repeatable)


def _growth(runner: Runner, run: Run, mean: bool) -> tuple[float | None, bool]:
    batch = run.batch
    # Never as many rows as the batch has: random draws of the batch's own shape are not dealt out.
    pair = [0, 1] if batch.size != 2 else [0, 1, 0]
    copies = 3 if batch.size == 2 * len(pair) else 2
    try:
        once, repeated = (runner.gradient(batch, pair * n).plus(run.penalty, -1) for n in (1, copies))
    except Exception:
        # The loss runs on some batch sizes only, which is reported by itself.
        return None, False
    wanted = once.times(1 if mean else copies)
    if (
        not (once.is_finite() and repeated.is_finite())
        or gap_between(repeated, wanted).worst <= runner.rounding
    ):
        return None, False
    factor = repeated.multiple_of(wanted)
    uniform = gap_between(repeated, wanted.times(factor)).worst <= runner.rounding
    return (max(factor, 0.0) ** (1 / math.log2(3)) if copies == 3 else factor), uniform


def _interacts(runner: Runner, batch: Batch, whole: Gradients, tolerance: float) -> bool:
    """Swap the two halves of the batch for other samples, singly and together: a sum's changes add up."""
    rows, half = list(range(batch.size)), batch.size // 2
    for others in (rows[::-1], [rows[-1]] * half + [0] * (batch.size - half)):
        try:
            both = runner.gradient(batch, others)
            front = runner.gradient(batch, others[:half] + rows[half:])
            back = runner.gradient(batch, rows[:half] + others[half:])
        except Exception:
            # The loss accepts only some combinations of samples, so it looks at them together.
            return True
        if gap_between(front.plus(back), whole.plus(both)).worst > tolerance:
            return True
    return False
