"""Gives each sample the same random draws alone as it has in its batch."""

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpcheck.diagnostics.stacks import Frame, Stack
from dpcheck.tracing.torch_internals import DispatchMode, Operator, signature_of
from dpcheck_engine._base.generators import global_generators, set_state, state_of

# A draw from [0, 1) that is above the usual rates of dropping, and below those of keeping.
_CONSTANT = 0.55


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    saved = [(each, state_of(each)) for each in (*global_generators(), *_default_generators())]
    try:
        yield
    finally:
        for generator, state in saved:
            set_state(generator, state)


def seed_torch(seed: int) -> None:
    for generator in _default_generators():
        generator.manual_seed(seed)


def seed_everything(seed: int) -> None:
    seed_torch(seed)
    for module in global_generators():
        module.seed(seed)


def torch_random_state() -> list[Any]:
    return list(map(state_of, _default_generators()))


def foreign_random_state(held: Sequence[Any]) -> list[Any]:
    """Return the states of the generators whose draws no mode sees: Python's and NumPy's."""
    return [state_of(each) for each in (*global_generators(), *held) if not isinstance(each, torch.Generator)]


class FromOutside(DispatchMode):
    """Keeps the tensors that are made of Python's or NumPy's numbers, whichever generator drew them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:
            self.tensors.append(args[0].clone())
        return func(*args, **(kwargs or {}))


def current_site() -> Frame | None:
    return Stack.capture(sys._getframe(1)).innermost("user", "library")


class BatchDraws:
    """The random tensors of a run on a whole batch, by the place that drew them."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.by_site: dict[object, list[Tensor]] = defaultdict(list)
        self.recorded = False
        # False once some draw could not be matched to the samples.
        self.repeatable = True


class PinnedRandomness(DispatchMode):
    """Dropout keeps everything. Other draws are recorded on the whole batch, then dealt out by row."""

    def __init__(self, draws: BatchDraws, rows: Sequence[int]) -> None:
        super().__init__()
        self._draws, self._rows = draws, list(rows)
        self._seen: Counter[object] = Counter()

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(func), kwargs or {}
        if (kept := _without_dropout(func, args, kwargs)) is not None:
            return kept
        if not signature.random:
            return func(*args, **kwargs)
        arguments = signature.bind(args, kwargs)
        if signature.name == "bernoulli" and signature.written and isinstance(arguments["p"], float):
            return args[0].fill_(1)
        if signature.name == "rrelu_with_noise":
            slope = (arguments["lower"] + arguments["upper"]) / 2
            return func(*args[:2], slope, slope, arguments["training"])
        result = func(*args, **kwargs)
        # A permutation of the batch is of the rows themselves, and no sample's own draw.
        if isinstance(result, Tensor) and signature.name != "randperm":
            self._deal((func, current_site()), result)
        return result

    def _deal(self, site: object, result: Tensor) -> None:
        draws, earlier = self._draws, self._draws.by_site[site]
        if not draws.recorded:
            earlier.append(result.clone())
            return
        whole = earlier[self._seen[site] % len(earlier)] if earlier else None
        self._seen[site] += 1
        share = None if whole is None else self._share_of(whole, result.shape)
        if share is None:
            draws.repeatable = False
        else:
            result.copy_(share)

    def _share_of(self, whole: Tensor, shape: torch.Size) -> Tensor | None:
        if whole.shape == shape:
            return whole
        size = self._draws.batch_size
        for axis, length in enumerate(whole.shape):
            if length and length % size == 0:
                rows = torch.tensor(self._rows, device=whole.device)
                share = whole.unflatten(axis, (size, -1)).index_select(axis, rows).flatten(axis, axis + 1)
                if share.shape == shape:
                    return share
        return None

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        draws = self._draws
        # A loop that draws once for each sample makes fewer draws on a part of the batch.
        if draws.recorded and any(count % len(draws.by_site[s] or [0]) for s, count in self._seen.items()):
            draws.repeatable = False
        draws.recorded = True


class FixedDraws(DispatchMode):
    """Gives every sample the same draws, whether it runs alone or the bundled engine runs it with others.

    The engine makes the common draws for many samples in one call, so those are constants. It makes any
    other once for each sample, so there a fixed seed is enough.
    """

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(func), kwargs or {}
        if (kept := _without_dropout(func, args, kwargs)) is not None:
            return kept
        if not signature.random:
            return func(*args, **kwargs)
        name, arguments = signature.name, signature.bind(args, kwargs)
        if signature.written and name == "bernoulli" and not isinstance(arguments["p"], Tensor):
            return args[0].fill_(arguments["p"] > 0)
        if signature.written == ("self",) and name == "uniform":
            return args[0].fill_(arguments["from"] + _CONSTANT * (arguments["to"] - arguments["from"]))
        if signature.written == ("self",) and name == "normal":
            return args[0].fill_(arguments["mean"] + _CONSTANT * arguments["std"])
        given = [each for each in arguments.values() if isinstance(each, torch.Generator)]
        states = [(each, each.get_state()) for each in (*given, *_default_generators())]
        try:
            for generator, _ in states:
                generator.manual_seed(0)
            result = func(*args, **kwargs)
        finally:
            for generator, state in states:
                generator.set_state(state)
        return result.fill_(_CONSTANT) if name in ("rand", "rand_like", "randn", "randn_like") else result


def _without_dropout(func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op that has dropout built in, or its backward op, at a rate of 0. Return None for any other.

    Nothing is scaled up either, so a fused kernel gives the same as the parts that the engine runs for it.
    """
    signature = signature_of(func)
    if signature.name == "_cudnn_init_dropout_state":
        return func(*args, **kwargs)  # It asserts that the rate is positive, and only seeds cuDNN.
    if signature.name == "native_dropout":
        return func(args[0], 0.0, args[2])
    if signature.name == "native_dropout_backward":
        return func(*args[:2], 1.0)
    # Not every backward op is tagged as random, and autograd gives it the rate that the model asked for.
    for rate in {"dropout_p", "dropout"}.intersection(signature.arguments):
        if signature.random or func.namespace == "aten":
            return func(**signature.bind(args, kwargs) | {rate: 0.0})
    return None


def _default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
