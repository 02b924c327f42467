"""Diffusion objectives. Each turns a clean image, noise and a uniform draw into a model input and a loss."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..data.uploads import upload

TIMESTEPS = 1000
BETA_START, BETA_END = 1e-4, 0.02
_HALF_BIN = 1 / 255  # of an 8-bit pixel in [-1, 1]

Denoiser = Callable[[Tensor, Tensor], Tensor]  # (noisy images, time) -> the model's output


def _mean_per_image(values: Tensor) -> Tensor:
    return values.flatten(1).mean(dim=1)


def flow_losses(denoise: Denoiser, clean: Tensor, noise: Tensor, uniform: Tensor) -> dict[str, Tensor]:
    """Returns the losses of flow matching, as in SiT (Ma et al., 2024): time runs from noise at 0 to data at 1."""
    velocity = denoise(noise.lerp(clean, uniform.view(-1, 1, 1, 1)), uniform)
    mse = _mean_per_image((velocity - (clean - noise)).square())
    return {"loss": mse, "mse": mse}


def _schedule() -> dict[str, Tensor]:
    beta = torch.linspace(BETA_START, BETA_END, TIMESTEPS, dtype=torch.float64, device="cpu")
    alpha_bar = (1 - beta).cumprod(dim=0)
    posterior_variance = beta * (1 - alpha_bar / (1 - beta)) / (1 - alpha_bar)
    posterior_variance[0] = posterior_variance[1]  # it is 0 at the first step, which has no logarithm
    return {
        "signal": alpha_bar.sqrt(),
        "noise": (1 - alpha_bar).sqrt(),
        "log_beta": beta.log(),
        "log_posterior_variance": posterior_variance.log(),
        # How far the posterior's mean moves for each unit of error in the predicted noise.
        "mean_error": beta / ((1 - beta) * (1 - alpha_bar)).sqrt(),
    }


_SCHEDULE = _schedule()


@functools.cache  # a CUDA graph cannot upload
def _schedule_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    return upload(torch.stack(list(_SCHEDULE.values())), device, dtype)


def _schedule_at(t: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    return dict(zip(_SCHEDULE, _schedule_table(t.device, dtype)[:, t], strict=True))


def _timesteps(uniform: Tensor) -> Tensor:
    return (uniform * TIMESTEPS).long().clamp(max=TIMESTEPS - 1)


def best_multiple_mse(objective: str, power: float | Tensor, uniform: Tensor) -> Tensor:
    """Returns the least error of c · noisy image at each noise level, for pixels of mean square `power`."""
    if objective == "flow":
        t = uniform
        return power + 1 - (t * power - (1 - t)).square() / (t.square() * power + (1 - t).square())
    at_t = _schedule_at(_timesteps(uniform), uniform.dtype)
    signal, noise = at_t["signal"].square(), at_t["noise"].square()
    return signal * power / (signal * power + noise)


def ddpm_losses(denoise: Denoiser, clean: Tensor, noise: Tensor, uniform: Tensor) -> dict[str, Tensor]:
    """Returns DiT's loss: the noise's error, plus the step's variational term if a variance is predicted."""
    t = _timesteps(uniform)
    at_t = _schedule_at(t.view(-1, 1, 1, 1), clean.dtype)
    output = denoise(at_t["signal"] * clean + at_t["noise"] * noise, t)
    channels = clean.shape[1]
    error = output[:, :channels] - noise
    mse = _mean_per_image(error.square())
    if output.shape[1] == channels:
        return {"loss": mse, "mse": mse}

    # Nichol and Dhariwal (2021), eq. 15 and 16: this term trains the variance only.
    true_log_variance = at_t["log_posterior_variance"]
    log_variance = true_log_variance.lerp(at_t["log_beta"], (output[:, channels:] + 1) / 2)
    gap = at_t["mean_error"] * error.detach()  # the true mean less the predicted one
    excess = true_log_variance - log_variance
    nats = 0.5 * (excess.expm1() - excess + gap.square() * (-log_variance).exp())
    if not t.is_cpu or (t == 0).any():  # few batches hold the last step, but a GPU would have to be asked
        nats = torch.where(t.view(-1, 1, 1, 1) == 0, _pixel_surprise(clean, gap, log_variance), nats)
    return {"loss": mse + _mean_per_image(nats) / math.log(2), "mse": mse}


def _pixel_surprise(clean: Tensor, gap: Tensor, log_variance: Tensor) -> Tensor:
    """Returns −log of the probability that the last step gives the pixel's 8-bit bin; the outer bins are open."""
    precision = (-0.5 * log_variance).exp()
    # Mirrored into the lower tail, where the difference of two CDFs keeps its digits.
    side = torch.where(gap > 0, -1.0, 1.0)
    upper = torch.where(side * clean > 0.999, 1.0, torch.special.ndtr((side * gap + _HALF_BIN) * precision))
    lower = torch.where(side * clean < -0.999, 0.0, torch.special.ndtr((side * gap - _HALF_BIN) * precision))
    return -(upper - lower).clamp_min(1e-12).log()
