"""Rewrites of a compiled graph that make inductor's C++ quicker."""

import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from ...internals import inductor_pass_class

aten = torch.ops.aten
_ROWS_PER_TILE = range(32, 7, -1)


class _Rational(NamedTuple):
    """x P(x²) / Q(x²) within the bound, and ±1 beyond it. The highest powers come first."""

    bound: float
    numerator: Sequence[float]
    denominator: Sequence[float]


# The minimax coefficients that Eigen publishes. Each is within 6e-7 of its value, and needs no exp.
_RATIONALS = {
    aten.erf.default: _Rational(
        3.9,
        [-2.72614225801306e-10, 2.77068142495902e-8, -2.10102402082508e-6, -5.69250639462346e-5,
         -7.34990630326855e-4, -2.95459980854025e-3, -1.60960333262415e-2],
        [-1.45660718464996e-5, -2.13374055278905e-4, -1.68282697438203e-3, -7.37332916720468e-3, -1.42647390514189e-2],
    ),
    aten.tanh.default: _Rational(
        7.9,
        [-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-8,
         1.48572235717979e-5, 6.37261928875436e-4, 4.89352455891786e-3],
        [1.19825839466702e-6, 1.18534705686654e-4, 2.26843463243900e-3, 4.89352518554385e-3],
    ),
}  # fmt: skip

Call = Callable[..., fx.Node]  # adds an operator to the graph


class CpuRewrites(inductor_pass_class()):  # type: ignore[misc]
    def __call__(self, graph: fx.Graph) -> None:
        def call(operator: Any, *args: Any, **kwargs: Any) -> fx.Node:
            return graph.call_function(operator, args, kwargs)

        for node in list(graph.nodes):
            rewrite = _tiled_column_sum if node.target is aten.sum.dim_IntList else _quicker_function
            with graph.inserting_before(node):
                replacement = rewrite(node, call)
            if replacement is not None:
                node.replace_all_uses_with(replacement)
                graph.erase_node(node)

    def uuid(self) -> bytes:
        return hashlib.sha256(Path(__file__).read_bytes()).digest()


def _tiled_column_sum(node: Any, call: Call) -> fx.Node | None:
    """Sums the gradient of a bias or gain in tiles of rows.

    Inductor's C++ walks down each whole column in turn, and misses the cache at every row.
    """
    source, axes = node.args[:2]
    *leading, width = source.meta["val"].shape or [1]
    rows, result = math.prod(leading), node.meta["val"]
    tile = next((size for size in _ROWS_PER_TILE if rows % size == 0 and rows > 4 * size), None)
    if tile is None or list(axes or ()) != list(range(len(leading))):
        return None
    tiles = call(aten.reshape.default, source, [rows // tile, tile, width])
    sums = call(aten.sum.dim_IntList, tiles, [1], dtype=torch.promote_types(result.dtype, torch.float32))
    total = call(torch.ops.prims.convert_element_type.default, call(aten.sum.dim_IntList, sums, [0]), result.dtype)
    return call(aten.reshape.default, total, list(result.shape))


def _quicker_function(node: Any, call: Call) -> fx.Node | None:
    if node.target not in _RATIONALS or node.args[0].meta["val"].dtype != torch.float32:
        return None
    x, rational = node.args[0], _RATIONALS[node.target]
    square = call(aten.mul.Tensor, x, x)

    def polynomial(coefficients: Sequence[float]) -> fx.Node:
        value = call(aten.mul.Tensor, square, coefficients[0])
        for coefficient in coefficients[1:-1]:
            value = call(aten.mul.Tensor, call(aten.add.Tensor, value, coefficient), square)
        return call(aten.add.Tensor, value, coefficients[-1])

    ratio = call(
        aten.div.Tensor, call(aten.mul.Tensor, x, polynomial(rational.numerator)), polynomial(rational.denominator)
    )
    value = call(aten.where.self, call(aten.lt.Scalar, square, rational.bound**2), ratio, x)
    return call(aten.clamp_max.default, call(aten.clamp_min.default, value, -1.0), 1.0)
