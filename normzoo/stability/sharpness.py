"""Sharpness: the top eigenvalue of the loss's Hessian H, and of Adam's P^-½ H P^-½."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer

from .activations import undisturbed

MAX_ITERATIONS = 50
TOLERANCE = 0.01  # of the residual, relative to the eigenvalue
NO_SYNCHRONIZED_SHARPNESS = "Sharpness needs a second derivative, and synchronised BatchNorm has none"


def top_eigenvalue(multiply: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """Returns the largest eigenvalue of a symmetric operator, by Lanczos iteration.

    Unlike power iteration it is not drawn to a large negative eigenvalue, and unlike scipy's it keeps
    three vectors, on the model's device.
    """
    vector = torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
    vector, previous, coupling = vector / vector.norm(), torch.zeros_like(like), 0.0
    tridiagonal = torch.zeros(MAX_ITERATIONS + 1, MAX_ITERATIONS + 1, dtype=torch.float64)
    for index in range(MAX_ITERATIONS):
        product = multiply(vector) - coupling * previous
        diagonal = product.dot(vector).item()
        product -= diagonal * vector
        coupling = product.norm().item()
        if not math.isfinite(coupling):
            return math.nan
        tridiagonal[index, index], tridiagonal[index + 1, index] = diagonal, coupling
        values, vectors = torch.linalg.eigh(tridiagonal[: index + 1, : index + 1])  # reads the lower triangle
        if coupling * abs(vectors[-1, -1]) <= TOLERANCE * abs(values[-1]):
            break
        previous, vector = vector, product / coupling
    return values[-1].item()


def _adam_scaling(optimizer: Optimizer | None, parameters: Sequence[Tensor]) -> Tensor | None:
    """Returns P^-½, for P = √v̂ + ε. None unless the optimiser treats every parameter as Adam does."""
    groups = {p: group for group in optimizer.param_groups for p in group["params"]} if optimizer else {}
    parts = []
    for parameter in parameters:
        state = optimizer.state.get(parameter, {}) if optimizer else {}
        if not {"exp_avg", "exp_avg_sq", "step"} <= state.keys():
            return None
        group = groups[parameter]
        second_moment = state["exp_avg_sq"] / (1 - group["betas"][1] ** float(state["step"]))
        parts.append((second_moment.sqrt() + group["eps"]).rsqrt().flatten())
    return torch.cat(parts)


def measure_sharpness(model: nn.Module, loss: Callable[[], Tensor], optimizer: Optimizer | None) -> dict[str, float]:
    if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()):
        raise ValueError(NO_SYNCHRONIZED_SHARPNESS + ".")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # The fused attention kernels have no second derivative.
    with undisturbed(model), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        gradients = torch.autograd.grad(loss(), parameters, create_graph=True, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients])

        def hessian_times(vector: Tensor) -> Tensor:
            parts = torch.autograd.grad(gradient, parameters, vector, retain_graph=True, materialize_grads=True)
            return parameters_to_vector([part.detach().contiguous() for part in parts])

        results = {"sharpness": top_eigenvalue(hessian_times, gradient)}
        if (scaling := _adam_scaling(optimizer, parameters)) is not None:
            results["sharpness_adam"] = top_eigenvalue(lambda v: scaling * hessian_times(scaling * v), gradient)
    return results
