"""Sampler, clipping, noise and accountant in one object, so that they cannot disagree."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck_engine._core.bounds import Bounds, parse_bounds, trainable
from dpcheck_engine._core.problem import LossFn
from dpcheck_engine._penalty.template import Template
from dpcheck_engine.data.collation import on_device
from dpcheck_engine.data.records import Draws, Records
from dpcheck_engine.mechanism import optimizers
from dpcheck_engine.mechanism.accounting import Mechanism, noise_for
from dpcheck_engine.mechanism.gradients import accumulate
from dpcheck_engine.mechanism.history import Budget, History, Run, new_token
from dpcheck_engine.mechanism.keystream import Keys, Stream, secret_torch_seed
from dpcheck_engine.mechanism.noise import scale_and_add_noise
from dpcheck_engine.mechanism.ranks import Ranks, refuse_wrappers
from dpcheck_engine.mechanism.settings import Settings, count_steps, not_negative, probability
from dpcheck_engine.training import checkpoints, replicas, shares
from dpcheck_engine.training.progress import ProgressBar


@dataclass(frozen=True, kw_only=True, eq=False)
class NotPrivate:
    """The last step's samples on this rank, as they are. Epsilon covers none of this.

    Attributes:
        losses: Each sample's loss, penalty included.
        norms: Each sample's gradient norm before clipping, and NaN where it is not finite.
        non_finite: How many samples were NaN or infinite, and so added nothing.
    """

    losses: Tensor = field(repr=False)
    norms: Tensor = field(repr=False)
    non_finite: int = field(repr=False)

    @property
    def batch_size(self) -> int:
        """How many records were really drawn."""
        return len(self.losses)

    @property
    def loss(self) -> float:
        """The mean loss of the finite samples, or NaN if there are none."""
        return float(self.losses[self.norms.isfinite()].mean())


class PrivateTraining:
    """DP-SGD for one model, optimizer and dataset.

    `dpcheck.make_private` takes the same arguments, documents them, and runs the checker first. The
    guarantee does not rest on that check: every value that `step` writes into the model and the optimizer
    is (epsilon, delta)-private for adding or removing one record, given a public dataset size and
    settings that do not depend on the data.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: Any,
        loss_fn: LossFn,
        **options: Any,
    ) -> None:
        self._model, self._optimizer, self._loss_fn = model, optimizer, loss_fn
        self._ranks = ranks = Ranks(model)
        self._history = History(ranks.bytes_of(0, new_token().encode()).decode())
        self._budget: Budget | None = None
        self._planned_steps: int | None = None
        self._templates: dict[torch.device, Template] = {}
        self._not_private: NotPrivate | None = None
        self._replicas_agree = False
        with ranks.together("setting up", self._outline):
            self._settings, records = check_arguments(model, dataset, loss_fn, options)
            self._size = records.size
            optimizers.check_optimizer(optimizer)
            optimizers.held_by(optimizer, trainable(model))
            records.spot_check()
            self._keys = Keys(self._settings.seed, ranks.rank)
            self._draws = Draws(records, self._settings, self._keys, ranks.size)
            self.max_grad_norm = self._settings.max_grad_norm
            self.noise_multiplier = self._plan()
            if self._settings.seed is not None:
                warnings.warn(
                    f"seed={self._settings.seed} makes the noise and the batches predictable, so this run "
                    "is not private. Use it only in tests.",
                    stacklevel=3,
                )
        shares.compare_datasets(records, ranks)
        self._synchronise()

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer

    @property
    def batch_size(self) -> int:
        """The expected number of records in a step, over all ranks."""
        return self._settings.batch_size

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self._size

    @property
    def steps_per_epoch(self) -> int:
        return self._count_steps(1, None)

    @property
    def steps(self) -> int:
        """How many steps the accountant has counted, those of loaded checkpoints included."""
        return self._history.steps

    @property
    def not_private(self) -> NotPrivate | None:
        """Raw figures of the last step, for debugging. Epsilon does not cover them."""
        return self._not_private

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation, in bounds. It may be set between steps."""
        return self._noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        value = not_negative("noise_multiplier", value)
        if value == 0:
            warnings.warn("noise_multiplier=0 gives no privacy: epsilon is infinite", stacklevel=2)
        self._noise_multiplier = value

    @property
    def max_grad_norm(self) -> float | Mapping[str, float]:
        """One bound, or bounds by parameter or module name. It may be set between steps."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | Mapping[str, float]) -> None:
        parse_bounds(self._model, value)
        self._max_grad_norm = dict(value) if isinstance(value, Mapping) else value

    def step(self) -> None:
        """Draw a sample, set each `.grad` to `(clipped sum + noise) / batch_size + penalty`, and update.

        A step that fails before its noised gradient exists changes no weight and is not counted. From
        then on it is counted, whatever follows.

        Raises:
            BudgetExceededError: The step would pass `target_epsilon`.
            StateLeakError: The model writes data into its state.
        """
        ranks = self._ranks
        renewed = self._synchronised.differ_from(self._model)
        with ranks.together("preparing a step", lambda: self._outline() | {"having new parameters": renewed}):
            # Read once, so that a hook that changes the settings in mid-step cannot part them.
            mechanism, bounds = self._mechanism(), parse_bounds(self._model, self._max_grad_norm)
            parameters = trainable(self._model)
            held = optimizers.held_by(self._optimizer, parameters)
            self._require(1)
        if renewed or not self._replicas_agree:
            self._synchronise()
        self._replicas_agree = False
        # Optimizers skip what has no gradient, so momentum and weight decay move nothing that is frozen.
        for tensor in held:
            tensor.grad = None
        try:
            with ranks.together("computing gradients"):
                gradients = self._noised_gradients(parameters, bounds, mechanism)
        except BaseException:
            self._draws.restart()
            raise
        self._history.record(mechanism)
        ranks.add_up(gradients.values())
        with ranks.together("updating the weights"):
            for name, parameter in parameters.items():
                parameter.grad = optimizers.as_gradient(gradients.pop(name), parameter)
            self._optimizer.step()
        self._replicas_agree = True

    def fit(
        self,
        epochs: float | None = None,
        *,
        steps: int | None = None,
        scheduler: Any = None,
        progress: bool = True,
    ) -> None:
        """Take more steps, with a progress bar on stderr that shows epsilon.

        Args:
            epochs: How many epochs of `steps_per_epoch` steps.
            steps: How many steps. With neither, what is left of those that the run was set up with.
            scheduler: Its `step()` is called after each step.
            progress: Whether to show the bar. Only rank 0 does.
        """
        ranks = self._ranks
        with ranks.together("starting to fit", lambda: {"the steps to take": total}):
            if epochs is None and steps is None and self._planned_steps is not None:
                total = max(0, self._planned_steps - self.steps)
            else:
                total = self._count_steps(epochs, steps)
            if scheduler is not None:
                optimizers.check_scheduler(scheduler, self._optimizer)
        delta = self._settings.target_delta or 10.0 ** -max(5, len(str(self._size)))
        bar = ProgressBar(total, self.epsilon, delta) if progress and ranks.rank == 0 else None
        try:
            for _ in range(total):
                self.step()
                with ranks.together("finishing a step"):
                    if scheduler is not None:
                        scheduler.step()
                    if bar:
                        bar.advance()
        finally:
            if bar:
                bar.close()

    def epsilon(self, delta: float | None = None) -> float:
        """Return an upper bound on the epsilon of all counted steps, at `delta` or else `target_delta`."""
        if delta is None and self._settings.target_delta is None:
            raise TypeError("delta must be a number, as in epsilon(1e-5), not None: there is no target_delta")
        delta = probability("delta", self._settings.target_delta if delta is None else delta)
        return self._history.epsilon(delta, self._mechanism())

    def save(self, path: checkpoints.File, *, extra: Any = None) -> None:
        """Write model, optimizer and privacy history, atomically. One rank may call it, or all.

        `extra` is stored as it is, for a scheduler's state or the like, and `load` returns it.
        """
        checkpoints.save(path, self._model, {checkpoints.SOLE_OWNER: self._owner()}, extra)

    def load(self, path: checkpoints.File) -> Any:
        """Restore model and optimizer, and add the file's steps to those counted. All ranks must call it.

        The bound, the noise multiplier and what is frozen stay as they are.

        Raises:
            CheckpointError: The file is damaged or does not fit. Nothing was changed.
        """
        extra = checkpoints.load(path, self._model, {checkpoints.SOLE_OWNER: self._owner()}, self._ranks)
        self._resume()
        return extra

    def _noised_gradients(
        self, parameters: dict[str, Tensor], bounds: Bounds, mechanism: Mechanism
    ) -> dict[str, Tensor]:
        """Return this rank's share of the gradient. No sum leaves here without its noise."""
        step, ranks = self.steps, self._ranks
        device = next(self._model.parameters()).device
        if device not in self._templates:
            self._templates = {device: Template(on_device(self._draws.example, device))}
        devices = {device, *(parameter.device for parameter in parameters.values())}
        with secret_torch_seed(Stream(self._keys.key("dropout", step)), devices):
            batches, template = self._draws.batches(step, device), self._templates[device]
            clipped = accumulate(self._model, batches, self._loss_fn, bounds=bounds, template=template)
        self._not_private = NotPrivate(
            losses=clipped.losses, norms=clipped.norms, non_finite=clipped.non_finite
        )

        gradients = {name: clipped.sums[name].contiguous() for name in parameters}
        # Independent draws add up in variance, to that of one draw.
        deviation = mechanism.noise_multiplier * bounds.sensitivity / math.sqrt(ranks.size)
        with torch.no_grad():
            stream, on_host = Stream(self._keys.key("noise", step)), self._settings.host_noise
            scale_and_add_noise(gradients.values(), 1 / self.batch_size, deviation, stream, on_host=on_host)
            for name, penalty in clipped.penalty.items() if ranks.rank == 0 else ():
                gradients[name] += penalty
        return gradients

    def _synchronise(self) -> None:
        replicas.synchronise(self._model, self._optimizer, self._ranks)
        self._synchronised, self._replicas_agree = replicas.KnownParameters(self._model), True

    def _plan(self) -> float:
        """Set the planned steps and the budget, and return the noise multiplier to begin with."""
        settings = self._settings
        if settings.epochs is not None or settings.steps is not None:
            self._planned_steps = self._count_steps(settings.epochs, settings.steps)
        if settings.noise_multiplier is not None:
            return settings.noise_multiplier
        assert settings.target_epsilon and settings.target_delta and self._planned_steps
        noise = noise_for(
            self.sample_rate, self._planned_steps, settings.target_epsilon, settings.target_delta
        )
        plan = Run(Mechanism(self.sample_rate, noise), self._planned_steps)
        self._budget = Budget(self._history, settings.target_epsilon, settings.target_delta, plan)
        return noise

    def _outline(self) -> dict[str, Any]:
        bounds = parse_bounds(self._model, self._max_grad_norm)
        return replicas.outline(self._model, self._optimizer) | {
            "the dataset's size": self._size,
            "batch_size": self.batch_size,
            "noise_multiplier": self._noise_multiplier,
            "max_grad_norm": (bounds.limits, list(bounds.group.values())),
            "the steps counted": self.steps,
        }

    def _mechanism(self) -> Mechanism:
        return Mechanism(self.sample_rate, self._noise_multiplier)

    def _count_steps(self, epochs: float | None, steps: int | None) -> int:
        return count_steps(epochs, steps, self._size, self.batch_size)

    def _require(self, steps: int) -> None:
        if self._budget is not None:
            self._budget.require(self._mechanism(), steps)

    def _owner(self) -> checkpoints.Owner:
        return checkpoints.Owner(self._optimizer, self._history)

    def _resume(self) -> None:
        self._draws.restart()
        if self._budget is not None:
            self._budget.forget()


def check_arguments(
    model: nn.Module, dataset: Any, loss_fn: LossFn, options: Mapping[str, Any]
) -> tuple[Settings, Records]:
    """Raise for what is plainly wrong, before the model is run."""
    settings = Settings.parse(options)
    parse_bounds(model, settings.max_grad_norm)
    refuse_wrappers(model)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable as loss_fn(model, batch), not {loss_fn!r}")
    return settings, Records(dataset, settings)
