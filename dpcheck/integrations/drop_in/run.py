"""One call of `make_private`: its samples on their way from the loader to `PrivateGradients`."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck.checker.analysis.optimizers import optimizer_findings, read_optimizer
from dpcheck.diagnostics.errors import CannotCheckError
from dpcheck.diagnostics.findings import Finding, Place
from dpcheck.diagnostics.locations import here
from dpcheck.diagnostics.stacks import Frame
from dpcheck.integrations.drop_in import refusals
from dpcheck.integrations.drop_in.anticipation import Anticipation, can_be_served, served
from dpcheck.integrations.drop_in.backward import LOOPS
from dpcheck.integrations.drop_in.checks import Checks
from dpcheck.integrations.drop_in.entries import Delivery, Entry, site_of
from dpcheck.integrations.drop_in.replay import Replay, SizeMattersError, twice
from dpcheck.integrations.drop_in.state import CallState
from dpcheck.integrations.drop_in.vetting import program_for
from dpcheck.integrations.made_up import made_up_row
from dpcheck.watching.events import LeftTorch, Unreplayable
from dpcheck_engine import BudgetExceededError, PrivateGradients, SampleReader, StateLeakError
from dpcheck_engine._base.batch import Batch

_NOT_COVERED = "the accountant counts one fresh Poisson sample for each step, so epsilon would not hold"
_VERDICT = (
    "The checker found no error in the loop: each loss that it wrote was checked before its first step."
)
_EVERY_BATCH = "run zero_grad, backward and step once for every batch, however small"


@dataclass(eq=False, kw_only=True)
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    dataset: Any
    reader: SampleReader
    steps_per_epoch: int
    # The options of `PrivateGradients`, which is made at the first batch: the optimizer may grow until then.
    options: dict[str, Any]
    earlier_steps: Callable[[], Mapping[str, Any]]
    # Puts the samples back on the axis on which the user's collator has them.
    as_collated: Callable[[Any], Any] | None
    largest_batch: int | None
    is_mean: bool
    place: Place | None
    gradients: PrivateGradients | None = None
    # Where Python has read a value or a size of any batch, in order.
    reads: dict[Frame, None] = field(default_factory=dict)
    # The lines whose sizes served only logging so far. They get plain integers, which count as data.
    logged_sizes: set[Frame | None] = field(default_factory=set)
    _replay: Replay | None = None
    # Whether the last two steps had the same loss, and its calls wrote nothing.
    _is_steady: bool = False
    # The shape of each row of the model's output, if that is one tensor with the samples first.
    _row_shape: tuple[int, ...] | None = None
    _sample_in_parts: object = None
    _warned: set[object] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._checks = Checks(self)

    def warn_once(self, finding: Finding) -> None:
        if (finding.code, finding.place) not in self._warned:
            self._warned.add((finding.code, finding.place))
            refusals.report([finding])

    def start(self) -> PrivateGradients:
        __tracebackhide__ = True
        if self.gradients is None:
            found = optimizer_findings(read_optimizer(self.optimizer, self.model))
            refusals.report(dataclasses.replace(each, place=self.place) for each in found)
            self.reader.population.verdict = _VERDICT
            self.gradients = PrivateGradients(
                self.model,
                self.optimizer,
                self.reader.population,
                examples=self.reader.examples,
                steps_per_epoch=self.steps_per_epoch,
                **self.options,
            )
        if (earlier := self.earlier_steps())["runs"] != self.gradients.state_dict()["runs"]:
            self.gradients.load_state_dict(earlier)
        return self.gradients

    def batches(self, part_size: int | None) -> Iterator[Any]:
        """One epoch. The tape stays on between its steps, to see what the loop keeps of each batch."""
        __tracebackhide__ = True
        with LOOPS.paused():
            self._refuse_accumulation(None)
            self.close()
            gradients = self.start()
            samples = self.reader.read(gradients, self.steps_per_epoch, part_size)
        steps = gradients.steps
        LOOPS.passes += 1
        try:
            while True:
                with LOOPS.paused():
                    if (drawn := next(samples, None)) is None:
                        break
                    sample, parts, rows = drawn
                    is_whole, parts = len(parts) == 1, parts or [made_up_row(self.reader.examples[0])]
                while parts:
                    yield self._deliver(
                        parts.pop(0), Delivery(self, sample, rows, not parts, may_anticipate=is_whole)
                    )
            with LOOPS.paused():
                if gradients.steps == steps:
                    # It was no epoch of training.
                    self._refuse_accumulation(None)
                    self.close()
        finally:
            LOOPS.passes -= 1
            LOOPS.stop_if_idle()

    def _deliver(self, batch: Any, delivery: Delivery) -> Any:
        with LOOPS.paused():
            if self._checks.has_needed_pairs and Batch(batch).size == 1:
                batch = twice(batch)
            LOOPS.deliveries.add(delivery)
            weakref.finalize(delivery, LOOPS.stop_if_idle).atexit = False
            given = LOOPS.tape.deliver(Batch(batch), delivery)
        return self.as_collated(given) if self.as_collated else given

    def close(self) -> None:
        """Give up the batches that have had no step."""
        LOOPS.forget(self)
        for delivery in LOOPS.open:
            if delivery.run is self:
                delivery.close()
        LOOPS.update()

    def _passes(self) -> list[Entry]:
        return [entry for run, entry in LOOPS.waiting if run is self]

    def _refuse_accumulation(self, own: Delivery | None) -> None:
        __tracebackhide__ = True
        for entry in self._passes():
            if entry.delivery not in (None, own) and entry.delivery and entry.delivery.is_open:
                self.close()
                remedy = f"{_EVERY_BATCH}, and use BatchMemoryManager to save memory"
                message = "this backward pass gets no step of the private optimizer before the next batch's"
                refusals.refuse("DP712", message, _NOT_COVERED, remedy, site_of(entry.frame))

    def release(self, prepare: Callable[[PrivateGradients], None]) -> bool:
        """Set each `.grad` to the noised gradient, unless more parts of this sample are to come."""
        __tracebackhide__ = True
        with LOOPS.paused():
            try:
                return self._release(prepare)
            except BaseException:
                self.close()
                raise
            finally:
                LOOPS.forget(self)

    def _release(self, prepare: Callable[[PrivateGradients], None]) -> bool:
        __tracebackhide__ = True
        passes = self._passes()
        delivery = self._delivery_of(passes)
        gradients, rows = self.gradients, delivery.rows
        if gradients is None or gradients.pending[:1] != (delivery.sample,):
            message = "an earlier batch of this epoch got no step"
            refusals.refuse("DP753", message, _NOT_COVERED, f"{_EVERY_BATCH}. To resume, start a new epoch")
        has_written = any(state.has_written for _, state in delivery.calls)
        program = program_for(passes, delivery, LOOPS.tape, self.model)
        is_spoilt = delivery.anticipation is not None and not delivery.anticipation.holds()
        delivery.close()
        LOOPS.end_turn()
        last = self._replay and self._replay.program
        self._is_steady = program == last and not (has_written or is_spoilt)
        if self._sample_in_parts is delivery.sample and program != last:
            remedy = "build the criterion before the loop, and change its numbers only after a real step"
            refusals.judge(Unreplayable("the parts of one sample have different losses", remedy, here()))
        with self._as_findings(), torch.enable_grad():
            if self._replay is None or program != last or is_spoilt:
                if last:
                    self._checks.judge_change(last, program)
                self._replay = Replay(program, doubled=self._checks.needs_pairs(program))
            if not delivery.is_last_part:
                self._sample_in_parts = delivery.sample
                return False
            prepare(gradients)
            gradients.release(delivery.sample, rows, self._replay.loss_fn)
        return True

    def serve(
        self, call: Entry, state: CallState, inputs: list[Tensor], compute: Callable[[], Tensor]
    ) -> Tensor | None:
        """Return the result of the loop's first call of the model, if the engine's pass can give it."""
        delivery = call.delivery
        if not (delivery and delivery.may_anticipate and delivery.is_open and call.target is self.model):
            return None
        delivery.may_anticipate = False
        if not (self._is_steady and self._replay and self.gradients) or self._row_shape is None:
            return None
        with LOOPS.paused():
            if not can_be_served(call, inputs) or any(each.has_written for _, each in delivery.calls):
                return None
            delivery.anticipation = Anticipation(self._replay, call, state, LOOPS.tape)
            with torch.autocast(inputs[0].device.type, enabled=False):
                result = delivery.anticipation.run(self.gradients, delivery, inputs)
            if result is None or result.shape[1:] != self._row_shape:
                return None
            return served(result, self.model, compute)

    def note_result(self, call: Entry, result: Any) -> None:
        if call.target is self.model and call.delivery and call.delivery.is_open:
            size = len(call.delivery.sample.indices)
            if size > 1:
                has_rows = type(result) is Tensor and result.requires_grad and result.shape[:1] == (size,)
                self._row_shape = result.shape[1:] if has_rows else None

    def _delivery_of(self, passes: list[Entry]) -> Delivery:
        __tracebackhide__ = True
        own = [entry.delivery for entry in passes if entry.delivery and entry.delivery.run is self]
        if not own and any(parameter.grad is not None for parameter in self.model.parameters()):
            message = "this step's gradient is not from a new batch of the private loader"
            refusals.refuse("DP751", message, _NOT_COVERED, "iterate the loader that make_private returns")
        if not own:
            refusals.refuse(
                "DP725", "this step follows no backward pass", "there is no gradient", _EVERY_BATCH
            )
        if not own[-1].is_open:
            remedy = "take one step for each batch, as the loader gives it"
            refusals.refuse(
                "DP752", "this batch has had its step, or its epoch is over", _NOT_COVERED, remedy
            )
        self._refuse_accumulation(own[-1])
        return own[-1]

    @contextlib.contextmanager
    def _as_findings(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except SizeMattersError as error:
            refusals.judge(
                LeftTorch("Python reads a size that is another for a sample alone", site_of(error.frame))
            )
        except CannotCheckError as error:
            remedy = "make the model and the loss work for any number of samples, also one"
            refusals.refuse(
                "DP408", str(error), "each sample's gradient cannot be computed", remedy, error.place
            )
        except StateLeakError as error:
            remedy = "remove the write; dpcheck.fix rewrites BatchNorm and its like"
            place = Place(*error.source) if error.source else None
            refusals.refuse("DP303", str(error), "epsilon would not cover that state", remedy, place)
        except BudgetExceededError as error:
            remedy = "plan for all the epochs that are run, or stop when the budget is spent"
            refusals.refuse("DP763", str(error), "the step was not taken", remedy)
