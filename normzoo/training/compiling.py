"""Compiles a model block by block, so that blocks of one shape share their code, as later runs do through the cache."""

import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, fx, nn
from torch._inductor.custom_graph_pass import CustomGraphPass

from ..models.layers.residual import Block, Branch, Residual

_ROWS_PER_TILE = range(32, 7, -1)
_compiled_for: list[object] = []  # what this process holds code for


class _TensorDropPath(nn.Module):
    """timm's, with its rate in a tensor. The compiler would build a graph for each different number."""

    def __init__(self, rate: float, device: torch.device) -> None:
        super().__init__()
        self.keep = torch.tensor(1 - rate, device=device)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        is_kept = torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < self.keep
        return (x * (is_kept / self.keep)).type_as(x)


def _hoist_constants(model: nn.Module, device: torch.device) -> None:
    branches: list[Any] = [module for module in model.modules() if isinstance(module, Branch)]
    rates = {branch: branch.drop_path.drop_prob for branch in branches if isinstance(branch.drop_path, DropPath)}
    if len(set(rates.values()) - {0}) > 1:
        for branch, rate in rates.items():
            branch.drop_path = _TensorDropPath(rate, device).train(branch.training)
    residuals = [module for module in model.modules() if isinstance(module, Residual)]
    if len({residual.input_scale for residual in residuals}) > 1:
        for residual in residuals:
            residual.input_scale = torch.tensor(residual.input_scale or 1.0, device=device)


class _TiledColumnSums(CustomGraphPass):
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
    return {name: value for name, value in wanted.items() if name in torch._inductor.list_options()}


def compile_blocks(model: nn.Module, key: object) -> None:
    """A model with the same `key` as the last one, as in a sweep over rates, reuses its code at once."""
    if _compiled_for != [key]:
        torch.compiler.reset()  # or earlier models would count towards the limit on graphs
        _compiled_for[:] = [key]
    device = next(model.parameters()).device
    _hoist_constants(model, device)
    parts: list[nn.Module] = [module for module in model.modules() if isinstance(module, Block)] or [model]
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 2 * len(parts))
    torch._dynamo.config.suppress_errors = True  # a broken toolchain costs a warning and speed, not the run
    options = _options(device)
    for part in parts:
        part.compile(dynamic=False, options=options)
