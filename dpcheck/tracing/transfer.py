"""How each class of op carries one channel of marks from its inputs to its outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dpcheck.torch_internals import Operator
from dpcheck_engine._base.nested import tensors_in


@dataclass(frozen=True)
class Step:
    """One op that has run: its arguments by name, its outputs, and one channel of their marks."""

    name: str
    operator: Operator
    arguments: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    marks: Callable[[Tensor], Tensor]

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def first(self) -> Tensor:
        return self.inputs[0]

    def full(self, tensor: Tensor) -> Tensor:
        return self.marks(tensor).expand(tensor.shape)


# A rule returns the marks of the outputs in order. Outputs of the first one's shape share its marks.
Transfer = Callable[[Step], Tensor | list[Tensor]]
Rule = TypeVar("Rule", bound=Transfer)
TRANSFERS: dict[str, Transfer] = {}


def transfer(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        TRANSFERS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def join(*marks: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, marks)


def across(marks: Tensor, dims: Iterable[int] | None = None) -> Tensor:
    """Join along `dims`, or along all, and keep the rank."""
    chosen = list(range(marks.dim()) if dims is None else dims)
    return marks.amax(chosen, keepdim=True) if chosen and marks.dim() else marks


def everything(step: Step, tensors: Iterable[Tensor] | None = None) -> Tensor:
    marks = [step.marks(tensor).max() for tensor in (step.inputs if tensors is None else tensors)]
    return join(*marks) if marks else step.marks(step.first).new_zeros(())


def _dims(step: Step) -> list[int] | None:
    dim = step["dim"]
    return [dim] if isinstance(dim, int) else list(dim or ()) or None


def _rows(step: Step, tensor: Tensor, axis: int = 0) -> Tensor:
    marks = step.marks(tensor)
    return across(marks, (dim for dim in range(marks.dim()) if dim != axis)).reshape(-1)


def _along(rows: Tensor, output: Tensor, axis: int = 0) -> Tensor:
    return rows.reshape([-1 if dim == axis else 1 for dim in range(output.dim())])


@transfer(
    "_to_copy _prelu_kernel hardswish hardsigmoid hardtanh floor_divide masked_fill log_sigmoid_forward "
    "native_dropout rrelu_with_noise complex polar threshold softplus_backward leaky_relu_backward "
    "elu_backward hardtanh_backward normal poisson _standard_gamma binomial _conj_physical _to_dense "
    "_to_sparse fake_quantize_per_tensor_affine_cachemask __lshift__ __rshift__ heaviside "
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams"
)
def pointwise(step: Step) -> Tensor:
    return join(*map(step.marks, step.inputs))


@transfer("copy fill bernoulli")
def overwrite(step: Step) -> Tensor:
    draws_from_self = step.name == "bernoulli" and step["p"] is None
    return step.marks(step.first) if draws_from_self else _last_or_nothing(step)


def _last_or_nothing(step: Step) -> Tensor:
    return step.marks(step.inputs[-1]) if len(step.inputs) > 1 else nothing(step)


@transfer(
    "zero empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_zeros "
    "new_ones new_full new_empty_strided uniform exponential random cauchy log_normal geometric"
)
def nothing(step: Step) -> Tensor:
    return everything(step, ())


@transfer("median nanmedian mode kthvalue _is_all_true _is_any_true trace dot vdot dist")
def reduction(step: Step) -> Tensor:
    dims = _dims(step)
    marks = across(pointwise(step), dims)
    if dims is None or not marks.dim():
        return marks.reshape(())
    return marks if marks.dim() == step.outputs[0].dim() else marks.squeeze(dims)


@transfer(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod "
    "logcumsumexp cummax cummin glu _fft_r2c _fft_c2c _fft_c2r linalg_cross"
)
def scan(step: Step) -> Tensor:
    return across(pointwise(step), _dims(step))


@transfer("native_layer_norm _fused_rms_norm")
def trailing_norm(step: Step) -> Tensor:
    return across(pointwise(step), range(-len(step["normalized_shape"]), 0))


@transfer(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm "
    "miopen_batch_norm _batch_norm_with_update _batch_norm_no_update"
)
def batch_norm(step: Step) -> Tensor:
    marks = step.marks(step.first)
    if uses_batch_statistics(step.name, step.arguments):
        return across(marks, (dim for dim in range(marks.dim()) if dim != 1))
    return join(marks, everything(step, step.inputs[1:]))


def uses_batch_statistics(name: str, arguments: dict[str, Any]) -> bool:
    return "batch_norm" in name and bool(arguments.get("training", name.endswith("with_update")))


@transfer("mm bmm addmm baddbmm _addmm_activation _sparse_addmm")
def matrix_product(step: Step) -> Tensor:
    *bias, left, right = map(step.marks, step.inputs)
    return join(across(left, [-1]), across(right, [-2]), *bias)


@transfer("_grouped_mm")
def grouped_product(step: Step) -> Tensor:
    # The offsets only route each row to its expert's weights.
    return join(across(step.marks(step["self"]), [-1]), everything(step, [step["mat2"]]))


@transfer("histc bincount _unique2 unique_consecutive unique_dim")
def histogram(step: Step) -> Tensor:
    return everything(step)


@transfer("mv addmv")
def matrix_vector_product(step: Step) -> Tensor:
    *bias, matrix, vector = map(step.marks, step.inputs)
    return join(matrix.amax(-1), vector.max(), *bias)


@transfer("_cdist_forward _euclidean_dist")
def distances(step: Step) -> Tensor:
    left, right = (across(step.marks(tensor), [-1]) for tensor in step.inputs)
    return join(left, right.mT)


@transfer("_trilinear")
def trilinear(step: Step) -> Tensor:
    operands = []
    for number, tensor in enumerate(step.inputs, 1):
        marks = step.marks(tensor)
        for dim in sorted(step[f"expand{number}"]):
            marks = marks.unsqueeze(dim)
        operands.append(across(marks, step["sumdim"]))
    return join(*operands).squeeze(step["sumdim"])


@transfer("convolution _convolution")
def convolution(step: Step) -> Tensor:
    groups, output = step["groups"], step.outputs[0]
    marks = step.marks(step.first)
    marks = across(marks, range(2, marks.dim()))
    weights = everything(step, step.inputs[1:])
    if groups == 1 or (marks.shape[1] == 1 and not weights):
        return join(across(marks, [1]), weights)
    # Per-sample filters are often applied by folding the samples into the groups.
    by_group = [marks.expand(-1, step.first.shape[1], *marks.shape[2:]).reshape(len(marks), groups, -1)]
    by_group += [_rows(step, t).expand(len(t)).reshape(1, groups, -1) for t in step.inputs[1:]]
    joined = join(*(part.amax(2) for part in by_group)).repeat_interleave(output.shape[1] // groups, 1)
    return joined.reshape(*joined.shape, *marks.shape[2:])


@transfer(
    "native_group_norm pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im grid_sampler_2d "
    "grid_sampler_3d cudnn_grid_sampler affine_grid_generator multinomial"
)
def row_wise(step: Step) -> Tensor:
    output = step.outputs[0]
    if step.first.dim() == 1:
        return everything(step)
    rows = [t for t in step.inputs if t.dim() > 1 and len(t) == len(output)]
    shared = [t for t in step.inputs if not any(t is row for row in rows)]
    return _along(join(*(_rows(step, tensor) for tensor in rows), everything(step, shared).view(1)), output)


def spatial(step: Step) -> Tensor:
    """Pooling, padding and resampling, whose names end in the number of axes that they touch."""
    count = next(n for n in (1, 2, 3) if f"{n}d" in step.name)
    return across(step.marks(step.first), range(-count, 0))


def attention(step: Step) -> Tensor:
    query = across(step.marks(step["query"]), [-1])
    grouped = step["key"].shape[:-2] != step["query"].shape[:-2]
    memory = [
        across(step.marks(step[name]), [-3, -2, -1] if grouped else [-2, -1]) for name in ("key", "value")
    ]
    masks = [across(step.marks(t), [-1]) for t in tensors_in([step["attn_mask"], step["attn_bias"]])]
    return join(query, *memory, *masks)


@transfer("mkldnn_rnn_layer")
def recurrent_layer(step: Step) -> list[Tensor]:
    states = [_rows(step, state, state.dim() - 2) for state in (step["hx_"], step["cx_"])]
    rows = join(_rows(step, step.first, 1), *states)
    return [_along(rows, output, output.dim() - 2) for output in step.outputs[:3]]


def matrix_function(step: Step) -> list[Tensor]:
    """Linear algebra, which takes each matrix of a stack by itself."""
    stack = step.first.dim() - 2
    marks = join(
        *(across(m, range(stack, m.dim())).reshape(m.shape[:stack]) for m in map(step.marks, step.inputs))
    )
    return [marks.reshape(*marks.shape, *[1] * (output.dim() - stack)) for output in step.outputs]


@transfer("searchsorted bucketize isin")
def lookup(step: Step) -> Tensor:
    values = step["elements"] if step.name == "isin" else step["self"]
    table = next(tensor for tensor in step.inputs if tensor is not values)
    by_row = step.name == "searchsorted" and table.dim() > 1
    return join(step.marks(values), across(step.marks(table), [-1]) if by_row else everything(step, [table]))


@transfer(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward multi_margin_loss "
    "multilabel_margin_loss_forward"
)
def loss(step: Step) -> list[Tensor]:
    return [everything(step) if step["reduction"] else loss_terms(step)]


def loss_terms(step: Step) -> Tensor:
    """Return the marks of a loss op's terms, before it reduces them."""
    if "nll" not in step.name and "multi" not in step.name:
        return pointwise(step)
    classes = min(1, step.first.dim() - 1)
    targets = step.marks(step["target"])
    targets = targets.amax(classes) if "multilabel" in step.name else targets
    return join(step.marks(step.first).amax(classes), targets, everything(step, tensors_in(step["weight"])))


@transfer("_ctc_loss")
def ctc_loss(step: Step) -> list[Tensor]:
    return [_rows(step, step.first, 1)]
