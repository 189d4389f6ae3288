"""Linear layers, matrix products and attention."""

from collections.abc import Sequence
from string import ascii_letters

import torch

from torch_bridge.conversion.lowering.builder import (
    Builder,
    NotLowerable,
    Operand,
    Value,
    long_axes,
)
from torch_bridge.conversion.lowering.layout import transpose
from torch_bridge.conversion.lowering.noise import drop_values
from torch_bridge.conversion.lowering.reductions import softmax_along
from torch_bridge.conversion.lowering.registry import lowers


def _transposed(b: Builder, x: Operand) -> Operand:
    return x.mT if isinstance(x, torch.Tensor) else transpose(b, x)


def _is_fixed_matrix(b: Builder, x: Operand) -> bool:
    return b.is_fixed(x) and x.ndim == 2


@lowers("linear")
def _linear(b: Builder, x: Operand, weight: Operand, bias: Operand | None = None) -> Value:
    if not (_is_fixed_matrix(b, weight) and b.is_fixed(bias) and isinstance(x, Value)):
        y = matmul(b, x, _transposed(b, weight) if weight.ndim == 2 else weight)
        return y if bias is None else b.elementwise("add", y, bias)
    order = x.order_ending_in(x.ndim - 1)
    inputs = [b.arrange(x, order), b.weight(weight, (1, 0))]
    if bias is not None:
        inputs.append(b.weight(bias))
    return b.apply("linear", inputs, (*x.shape[:-1], weight.shape[0]), order)


def _contract(b: Builder, operands: Sequence[Operand], terms: Sequence[str], result: str) -> Value:
    """Add an einsum whose terms have one letter for each axis. Axes of size 1 broadcast.

    Each operand is read in the order in which it is stored, so none is transposed first.
    """
    sizes: dict[str, int] = {}
    inputs = []
    stored_terms = []
    for x, term in zip(operands, terms, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            sizes[letter] = max(size, sizes.get(letter, 1))
        order = x.order if isinstance(x, Value) else long_axes(x.shape)
        inputs.append(b.arrange(x, order))
        stored_terms.append("..." + "".join(term[dim] for dim in order))  # "..." is the batch axis.
    shape = [sizes[letter] for letter in result]
    order = long_axes(shape)
    equation = f"{','.join(stored_terms)}->...{''.join(result[dim] for dim in order)}"
    return b.apply("einsum", inputs, shape, order, equation=equation)


@lowers("einsum")
def _einsum(b: Builder, equation: str, operands: Sequence[Operand], path: object = None) -> Value:
    """Spell out an implicit result and each "...", and then contract."""
    sources, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        used_once = [c for c in sorted(sources) if c.isalpha() and sources.count(c) == 1]
        result = "..." + "".join(used_once)
    terms = sources.split(",")
    ellipsis_ranks = [
        x.ndim - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)
    ]
    unused_letters = "".join(letter for letter in ascii_letters if letter not in equation)
    ellipsis = unused_letters[: max(ellipsis_ranks)]
    # As in broadcasting, a shorter ellipsis lines up with the end of the longest.
    terms = [
        term.replace("...", ellipsis[len(ellipsis) - rank :])
        for term, rank in zip(terms, ellipsis_ranks, strict=True)
    ]
    return _contract(b, operands, terms, result.replace("...", ellipsis))


@lowers("matmul", "mm", "bmm")
def matmul(b: Builder, x: Operand, y: Operand) -> Value:
    if isinstance(x, Value) and _is_fixed_matrix(b, y):
        return _linear(b, x, _transposed(b, y))
    # A vector on the left has no rows, and one on the right has no columns.
    rows = "i" if x.ndim > 1 else ""
    columns = "k" if y.ndim > 1 else ""
    return _einsum(b, f"...{rows}j,...j{columns}->...{rows}{columns}", [x, y])


@lowers("scaled_dot_product_attention")
def _attention(
    b: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    dropout: float = 0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        raise NotLowerable("uses grouped queries")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query = query * scale if isinstance(query, torch.Tensor) else b.elementwise("mul", query, scale)
    scores = matmul(b, query, _transposed(b, key))
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = b.elementwise("mask_scores", scores, mask)
    attention = softmax_along("softmax", b, scores, -1)
    return matmul(b, drop_values(b, attention, dropout, train=True), value)
