"""Tells a shortcut whether it would hide something from a user's hook."""

from torch import nn


def is_hooked(module: nn.Module) -> bool:
    """Returns whether the module has a hook of its own, or a `forward` that was replaced on the instance."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(len(registered) > 0 for registered in hooks) or "forward" in module.__dict__
