"""Compiles a model block by block, so that blocks of one shape share their code, as later runs do through the cache."""

import functools
from typing import Any

import torch
from torch import nn

from ...internals import dynamo_config, inductor_options
from ...models.structure import structure_of
from .cpu_rewrites import CpuRewrites

_compiled_for: list[object] = []  # what this process holds code for


@functools.cache  # options that are not the same objects count as another compiler
def _options(device: torch.device) -> dict[str, Any]:
    if device.type != "cpu":
        return {}
    wanted = {
        "post_grad_custom_post_pass": CpuRewrites(),
        "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds, as on a GPU
        "cpp.use_decompose_tanh": True,  # for half precision, which the rewrites leave alone
    }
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
