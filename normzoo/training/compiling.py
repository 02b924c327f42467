"""Compiles a model block by block, so that blocks of one shape share their code, as later runs do through the cache."""

import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from ..internals import dynamo_config, inductor_options, inductor_pass_class
from ..models.structure import structure_of

_ROWS_PER_TILE = range(32, 7, -1)
_compiled_for: list[object] = []  # what this process holds code for


class _TiledColumnSums(inductor_pass_class()):  # type: ignore[misc]
    """Sums the gradient of a bias or gain in tiles of rows.

    Inductor's C++ walks down each whole column in turn, and misses the cache at every row.
    """

    def __call__(self, graph: fx.Graph) -> None:
        aten = torch.ops.aten
        for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
            source, axes = node.args[:2]
            *leading, width = source.meta["val"].shape or [1]
            rows = math.prod(leading)
            tile = next((size for size in _ROWS_PER_TILE if rows % size == 0 and rows > 4 * size), None)
            if tile is None or list(axes or ()) != list(range(len(leading))):
                continue
            result = node.meta["val"]
            wide: dict[str, Any] = {"dtype": torch.promote_types(result.dtype, torch.float32)}
            with graph.inserting_before(node):
                total = graph.call_function(aten.reshape.default, (source, [rows // tile, tile, width]))
                total = graph.call_function(aten.sum.dim_IntList, (total, [1]), wide)
                total = graph.call_function(aten.sum.dim_IntList, (total, [0]))
                total = graph.call_function(torch.ops.prims.convert_element_type.default, (total, result.dtype))
                total = graph.call_function(aten.reshape.default, (total, list(result.shape)))
            node.replace_all_uses_with(total)
            graph.erase_node(node)

    def uuid(self) -> bytes:
        return hashlib.sha256(Path(__file__).read_bytes()).digest()


@functools.cache  # options that are not the same objects count as another compiler
def _options(device: torch.device) -> dict[str, Any]:
    if device.type != "cpu":
        return {}
    # tanh by way of exp is three times as quick, and within 2e-7.
    wanted = {"post_grad_custom_post_pass": _TiledColumnSums(), "cpp.use_decompose_tanh": True}
    return {name: value for name, value in wanted.items() if name in inductor_options()}


def compile_blocks(model: nn.Module, key: object) -> None:
    """Compiles its blocks. A model with the last one's `key`, as in a sweep over learning rates, reuses its code."""
    if _compiled_for != [key]:
        torch.compiler.reset()  # or earlier models would count towards the limit on graphs
        _compiled_for[:] = [key]
    parts, dynamo = structure_of(model).prepare_compilation(), dynamo_config()
    dynamo.recompile_limit = max(dynamo.recompile_limit, 2 * len(parts))
    dynamo.suppress_errors = True  # a broken toolchain costs a warning and speed, not the run
    options = _options(next(model.parameters()).device)
    for part in parts:
        part.compile(dynamic=False, options=options)
