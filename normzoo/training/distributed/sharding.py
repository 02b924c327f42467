"""FSDP2. What leaves a sharded run is whole tensors, so its files are those of any other run."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from ...internals import tree_map_only
from ...models.structure import Structure

SHARDED_OPTIMIZERS = ("adamw", "adam", "radam", "radamw", "sgd", "lamb")  # those tested against unsharded updates


def shard(structure: Structure, device: torch.device, reshard_after_forward: bool) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in structure.blocks.values():
        fully_shard(block, mesh=mesh, reshard_after_forward=reshard_after_forward)
    fully_shard(structure.model, mesh=mesh, reshard_after_forward=True)


def gathered(tree: Any) -> Any:
    """Returns the full tensors on the CPU, where a large model's state has room. Every rank must call it."""
    return tree_map_only(DTensor, lambda part: part.full_tensor().cpu(), tree)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def split_like(whole: Any, target: Tensor | None) -> Any:
    """Returns `whole` sharded as `target` is, if it has that shape."""
    if not isinstance(target, DTensor) or not isinstance(whole, Tensor) or whole.shape != target.shape:
        return whole
    return distribute_tensor(whole.to(target.device), target.device_mesh, target.placements, src_data_rank=None)


def load_model_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    own = model.state_dict()
    model.load_state_dict({key: split_like(value, own.get(key)) for key, value in state.items()})


def load_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    slots = {
        index: {name: split_like(value, parameters[index]) for name, value in values.items()}
        for index, values in state["state"].items()
    }
    optimizer.load_state_dict(state | {"state": slots})
