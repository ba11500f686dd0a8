"""Einsum, as products of matrices from left to right."""

import math
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from tailfuse._core import Error
from tailfuse.frontend import sizes
from tailfuse.onnx import kinds, views
from tailfuse.onnx.builder import Builder, Value
from tailfuse.onnx.ops.contractions import matmul
from tailfuse.onnx.ops.reductions import reduce
from tailfuse.onnx.ops.table import rule

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Term(NamedTuple):
    value: Value
    labels: list[str]  # One for each axis. Those of an ellipsis are numbers, counted from its end.


def _labels(term: str, rank: int | None, hidden: int = 0) -> list[str]:
    """An operand has a rank. The result has as many `hidden` axes as any operand."""
    if not (found := _TERM.fullmatch(term)):
        raise Error(f"the equation's term {term!r} is malformed")
    before, ellipsis, after = found.groups()
    count = hidden if rank is None else rank - len(before) - len(after)
    if rank is not None and (count < 0 or (count and not ellipsis)):
        raise Error(f"the equation's term {term!r} does not suit rank {rank}")
    return [*before, *map(str, range(count if ellipsis else 0, 0, -1)), *after]


def _arranged(b: Builder, term: _Term, labels: Sequence[str]) -> Value:
    """With an extent of 1 for each label that it lacks."""
    x = b.permute(term.value, [term.labels.index(x) for x in labels if x in term.labels])
    extents = iter(x.shape)
    return b.reshape(x, [next(extents) if label in term.labels else 1 for label in labels])


def _without_repeats(b: Builder, term: _Term) -> _Term:
    """A label that stands twice takes a diagonal."""
    x, labels = term
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return term
    extents = dict(zip(labels, x.shape, strict=True))
    if tuple(map(extents.get, labels)) != x.shape:
        raise Error(f"shape {list(x.shape)} has no diagonal {''.join(labels)}")
    indices = (
        views.positions(b, extents[k], len(distinct) - distinct.index(k) - 1) for k in labels
    )
    return _Term(b.apply("index", x, *indices, axes=[0]), distinct)


def _summed(b: Builder, term: _Term, kept: Container[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(reduce(b, "sum", term.value, axes, False), [x for x in term.labels if x in kept])


def _product(b: Builder, left: _Term, right: _Term, kept: Sequence[str]) -> _Term:
    left = _summed(b, left, [*kept, *right.labels])
    right = _summed(b, right, [*kept, *left.labels])
    shared = [x for x in left.labels if x in right.labels]
    batch, inner = ([x for x in shared if (x in kept) == is_kept] for is_kept in (True, False))
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))
    labels = [*batch, *rows, *columns]
    if not inner or left.value.dtype not in kinds.FLOATS:
        factors = (_arranged(b, term, [*labels, *inner]) for term in (left, right))
        return _summed(b, _Term(b.map("mul", *factors), [*labels, *inner]), labels)
    x, y = (
        _arranged(b, left, [*batch, *rows, *inner]),
        _arranged(b, right, [*batch, *columns, *inner]),
    )
    n, k = len(batch), len(inner)
    depth = sizes.broadcast(x.shape[-k:], y.shape[-k:])

    def as_matrices(v: Value) -> Value:
        v = views.broadcast(b, v, [*v.shape[:-k], *depth])
        return b.reshape(v, [*v.shape[:n], math.prod(v.shape[n:-k]), math.prod(depth)])

    product = matmul(b, as_matrices(x), views.swap_last(b, as_matrices(y)))
    return _Term(b.reshape(product, [*product.shape[:n], *x.shape[n:-k], *y.shape[n:-k]]), labels)


@rule("Einsum", types=kinds.NUMBERS)
def einsum(b: Builder, first: Value, *rest: Value, equation: str) -> Value:
    given, arrow, result = equation.replace(" ", "").partition("->")
    operands, texts = [first, *rest], given.split(",")
    if len(texts) != len(operands):
        raise Error(f"the equation {equation!r} does not suit {len(operands)} operands")
    terms = [_Term(x, _labels(text, x.ndim)) for x, text in zip(operands, texts, strict=True)]
    every = [label for term in terms for label in term.labels]
    if not arrow:
        result = "".join(["...", *sorted(x for x in every if x.isalpha() and every.count(x) == 1)])
    labels = _labels(result, None, len(set(filter(str.isdecimal, every))))
    if len(set(labels)) < len(labels) or not set(labels) <= set(every):
        raise Error(f"the equation {equation!r} has a result that its operands do not give")
    total, *others = (_without_repeats(b, term) for term in terms)
    for i, term in enumerate(others, 1):
        total = _product(b, total, term, [*labels, *(x for t in others[i:] for x in t.labels)])
    return _arranged(b, _summed(b, total, labels), labels)
