"""Linear layers, matrix products and attention."""

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

import torch

from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.layout import transpose
from torch_bridge.conversion.lowering.reductions import softmax_along
from torch_bridge.conversion.lowering.registry import lowers


def _transposed(b: Builder, x: Operand) -> Operand:
    return x.mT if isinstance(x, torch.Tensor) else transpose(b, x)


@lowers("linear")
def _linear(b: Builder, x: Operand, weight: Operand, bias: Operand | None = None) -> Value:
    fixed = isinstance(weight, torch.Tensor) and weight.ndim == 2 and not isinstance(bias, Value)
    if not (fixed and isinstance(x, Value)):
        y = matmul(b, x, _transposed(b, weight) if weight.ndim == 2 else weight)
        return y if bias is None else b.elementwise("add", y, bias)
    order = (*(dim for dim in x.order if dim != x.ndim - 1), x.ndim - 1)
    inputs = [b.arrange(x, order), b.weight(weight, (1, 0))]
    inputs += [] if bias is None else [b.weight(bias)]
    return b.apply("linear", inputs, (*x.shape[:-1], weight.shape[0]), order)


def _contract(b: Builder, operands: Sequence[Operand], terms: Sequence[str], result: str) -> Value:
    """An einsum with one letter for each axis, where axes of size 1 broadcast."""
    sizes: dict[str, int] = {}
    inputs, stored_terms = [], []
    for x, term in zip(operands, terms, strict=True):
        sizes |= {
            letter: max(n, sizes.get(letter, 1)) for letter, n in zip(term, x.shape, strict=True)
        }
        order = x.order if isinstance(x, Value) else [d for d in range(x.ndim) if x.shape[d] != 1]
        inputs.append(b.arrange(x, order))
        stored_terms.append("..." + "".join(term[dim] for dim in order))
    order = [dim for dim, letter in enumerate(result) if sizes[letter] != 1]
    equation = f"{','.join(stored_terms)}->...{''.join(result[dim] for dim in order)}"
    return b.apply("einsum", inputs, [sizes[letter] for letter in result], order, equation=equation)


@lowers("einsum")
def _einsum(b: Builder, equation: str, operands: Sequence[Operand], path: Any = None) -> Value:
    sources, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(
            c for c in sorted(sources) if c.isalpha() and sources.count(c) == 1
        )
    terms = sources.split(",")
    hidden = [x.ndim - len(t.replace("...", "")) for x, t in zip(operands, terms, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(hidden)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return _contract(b, operands, terms, result.replace("...", spare))


@lowers("matmul", "mm", "bmm")
def matmul(b: Builder, x: Operand, y: Operand) -> Value:
    if isinstance(y, torch.Tensor) and y.ndim == 2:
        return _linear(b, x, y.T)
    rows, columns = "i" * (x.ndim > 1), "k" * (y.ndim > 1)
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
    if dropout or enable_gqa:
        raise NotLowerable("uses dropout or grouped queries")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query = query * scale if isinstance(query, torch.Tensor) else b.elementwise("mul", query, scale)
    scores = matmul(b, query, _transposed(b, key))
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = b.elementwise("mask_scores", scores, mask)
    return matmul(b, softmax_along("softmax", b, scores, -1), value)
