"""The global gradient norm, on the scale that it has in the model's base."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...models.mup import scaled_parameters


class GradientNorm:
    """Weights the gradients of a model with `base_width` or `base_depth`, so that `clip_grad` keeps its meaning."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = {parameter: scaled.sgd for parameter, scaled in scaled_parameters(model).items()}

    def __call__(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        by_weight: dict[float, list[Tensor]] = {}
        for parameter in parameters:
            if parameter.grad is not None:
                by_weight.setdefault(self._weights.get(parameter, 1.0), []).append(parameter.grad)
        if by_weight.keys() <= {1.0}:
            return nn.utils.get_total_norm(by_weight.get(1.0, []))
        return nn.utils.get_total_norm([nn.utils.get_total_norm(grads) * w**0.5 for w, grads in by_weight.items()])
