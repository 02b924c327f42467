import json
import math
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import scipy.linalg
import torch
from diffusers import DDPMScheduler
from helpers import read_summary, train_arguments
from PIL import Image
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from normzoo.config.schema import DiffusionConfig
from normzoo.tasks.frechet import frechet_distance
from normzoo.tasks.objectives import ddpm_losses, flow_losses
from normzoo.tasks.sampling import guided, sample

BETA = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
ALPHA_BAR = (1 - BETA).cumprod(0)


def posterior(t, clean, noisy):
    """Ho et al. (2020), eq. 7."""
    before = ALPHA_BAR[t - 1] if t else torch.tensor(1.0, dtype=torch.float64)
    mean = (before.sqrt() * BETA[t] * clean + (1 - BETA[t]).sqrt() * (1 - before) * noisy) / (1 - ALPHA_BAR[t])
    return mean, BETA[t] * (1 - before) / (1 - ALPHA_BAR[t])


@pytest.mark.parametrize("t", [0, 1, 300, 999])
def test_ddpm_loss_against_the_papers_formulas(t):
    clean = torch.randint(0, 256, (2, 3, 4, 4)).double() / 127.5 - 1
    clean[0, 0, 0], clean[0, 0, 1] = -1, 1
    noise, seen = torch.randn_like(clean), []
    output = torch.cat([noise + 0.7 * torch.randn_like(noise), torch.rand_like(noise) * 2 - 1], 1).requires_grad_()
    losses = ddpm_losses(
        lambda *inputs: seen.extend(inputs) or output, clean, noise, torch.full((2,), (t + 0.5) / 1000)
    )
    noisy = seen[0]
    assert seen[1].tolist() == [t, t]
    assert_close(noisy, DDPMScheduler().add_noise(clean, noise, torch.tensor([t, t])), atol=1e-4, rtol=0)

    predicted_noise, v = output.detach().chunk(2, 1)
    predicted_clean = (noisy - (1 - ALPHA_BAR[t]).sqrt() * predicted_noise) / ALPHA_BAR[t].sqrt()
    smallest = posterior(max(t, 1), clean, noisy)[1]
    model = Normal(
        posterior(t, predicted_clean, noisy)[0], (BETA[t] ** ((v + 1) / 2) * smallest ** ((1 - v) / 2)).sqrt()
    )
    if t:
        nats = kl_divergence(Normal(posterior(t, clean, noisy)[0], smallest.sqrt()), model)
    else:
        upper, lower = model.cdf(clean + 1 / 255), model.cdf(clean - 1 / 255)
        nats = -(torch.where(clean == 1, 1, upper) - torch.where(clean == -1, 0, lower)).log()
    mse = (predicted_noise - noise).square().mean((1, 2, 3))
    assert_close(losses["loss"], mse + nats.mean((1, 2, 3)) / math.log(2))

    (gradient,) = torch.autograd.grad(losses["loss"].sum(), output)
    assert_close(gradient[:, :3], 2 * (predicted_noise - noise) / 48)  # the variational term leaves the mean alone
    assert gradient[:, 3:].any()


def test_flow_loss_vanishes_for_the_true_velocity():
    clean, noise = torch.randn(2, 3, 1, 4, 4)

    def true_velocity(noisy, t):
        return (clean - noisy) / (1 - t.view(-1, 1, 1, 1))

    assert flow_losses(true_velocity, clean, noise, torch.tensor([0.0, 0.3, 0.9]))["loss"].max() < 1e-9
    assert_close(
        flow_losses(lambda x, t: x * 0, clean, noise, torch.rand(3))["loss"].mean(), (clean - noise).square().mean()
    )


class GaussianOracle:
    """The exact denoiser for pixels drawn from N(±0.4, 0.15²), by class."""

    in_chans, pos_embed, patch_embed = 1, torch.zeros(1), SimpleNamespace(img_size=(16, 16))

    def __init__(self, objective, learn_sigma):
        self.objective, self.learn_sigma = objective, learn_sigma

    def __call__(self, x, t, y):
        signal, spread = (t, 1 - t) if self.objective == "flow" else (ALPHA_BAR[t] ** 0.5, (1 - ALPHA_BAR[t]) ** 0.5)
        mean = (0.8 * y - 0.4).view(-1, 1, 1, 1)
        residual = (x - signal * mean) / (signal**2 * 0.15**2 + spread**2)
        noise, clean = spread * residual, mean + signal * 0.15**2 * residual
        prediction = clean - noise if self.objective == "flow" else noise
        return torch.cat([prediction, torch.zeros_like(x)], 1) if self.learn_sigma else prediction


@pytest.mark.parametrize(("below", "steps", "above"), [(50, 61, 100), (200, 256, 500)])
def test_ddim_takes_a_step_count_that_does_not_divide_1000(below, steps, above):
    def spread(count):
        config = DiffusionConfig(sampler="ddim", sample_steps=count, guidance=1)
        return (next(sample(GaussianOracle("ddpm", False), torch.ones(4), config, 0, 4)) / 127.5).std().item()

    assert 0.12 < spread(below) < spread(steps) < spread(above) < 0.16  # more steps come closer to the true 0.15


def test_ddim_is_diffusers_where_the_step_count_divides_1000():
    from diffusers import DDIMScheduler

    oracle, config = GaussianOracle("ddpm", False), DiffusionConfig(sampler="ddim", sample_steps=20, guidance=1)
    with patch.object(GaussianOracle, "__call__", autospec=True, side_effect=GaussianOracle.__call__) as calls:
        (ours,) = sample(oracle, torch.ones(2), config, 0, 2)
    scheduler, x = DDIMScheduler(timestep_spacing="trailing"), calls.call_args_list[0].args[1]
    scheduler.set_timesteps(20)
    for t in scheduler.timesteps:
        x = scheduler.step(oracle(x, t, torch.ones(2)), t, x, use_clipped_model_output=True).prev_sample
    assert_close(ours / 127.5 - 1, x.float(), atol=1 / 255 + 1e-4, rtol=0)


@pytest.mark.parametrize(
    ("objective", "sampler", "learn_sigma"),
    [("ddpm", "ddpm", True), ("ddpm", "ddpm", False), ("ddpm", "ddim", True), ("flow", "euler", False)],
)
def test_samplers_recover_a_known_distribution_at_any_batch_size(objective, sampler, learn_sigma):
    config = DiffusionConfig(objective=objective, sampler=sampler, sample_steps=200, guidance=1)
    labels, oracle = torch.arange(8) % 2, GaussianOracle(objective, learn_sigma)
    whole, in_parts = (torch.cat(list(sample(oracle, labels, config, 0, size))) for size in (8, 5))
    assert torch.equal(whole, in_parts)
    deviations = whole / 127.5 - 1 - (0.8 * labels - 0.4).view(-1, 1, 1, 1)
    assert (deviations.mean().item(), deviations.std().item()) == pytest.approx((0, 0.15), abs=0.02)


@pytest.mark.parametrize(("channels", "expected"), [("all", [7, 7, 7, 7]), ("first-three", [7, 7, 7, 3])])
def test_guidance(channels, expected):
    def model(x, t, y):
        return torch.full((1, 8, 1, 1), 1.0 if y is None else 3.0)

    output = guided(model, torch.zeros(1, 4, 1, 1), 0, 0, DiffusionConfig(guidance=3, guidance_channels=channels))
    assert output.flatten().tolist() == [*expected, 3, 3, 3, 3]


def test_frechet_distance_against_scipy_and_with_singular_covariances():
    first, second = torch.randn(200, 6) @ torch.randn(6, 6), torch.randn(150, 6) * 2 + 1
    a, b = (np.cov(features.double().numpy().T) for features in (first, second))
    expected = (first.mean(0) - second.mean(0)).square().sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert frechet_distance(first, second) == pytest.approx(expected.item(), rel=1e-5)
    few = torch.randn(5, 50)
    assert frechet_distance(few, few + 2) == pytest.approx(4 * 50)


@pytest.mark.parametrize("objective", ["ddpm", "flow"])
def test_train_sample_and_evaluate(objective, cli):
    options = [f"--diffusion.objective={objective}", "--diffusion.sample_steps=3", "--diffusion.grid_per_class=2"]
    cli(*train_arguments("run", *options, "--train.steps=20", "--train.eval_every=10", config="dit_digits"))
    summary = read_summary("run")
    assert summary["val/loss"] < summary["val/loss_init"]
    assert sorted(path.name for path in Path("run/samples").iterdir()) == ["step-00000010.png", "step-00000020.png"]
    # The validation noise depends on neither the batch size nor the run's seed.
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("\nseed: 0", "\nseed: 5"))
    assert json.loads(cli("eval", "run", "--train.batch_size=7"))["val/loss"] == pytest.approx(summary["val/loss"])

    cli("sample", "run", "--classes=3,5", "--count=6")
    assert Image.open("run/samples/grid-1.png").size == (3 * 34 + 2, 2 * 34 + 2)
    cli("sample", "run", "--out=images", "--count=12")
    assert [Image.open(path).size for path in Path("images").iterdir()] == [(8, 8)] * 12
    assert "not empty" in cli("sample", "run", "--out=images", code=2)
    assert "no effect" in cli("sample", "run", "--optim.lr=1", code=2)

    cli(*train_arguments("judge"))
    assert "only a DiT" in cli("sample", "judge", code=2)
    output = cli("eval", "run", "--features=judge", "--samples=20")
    assert json.loads(output)["frechet_distance/judge"] > 0 and "fid" not in output.lower()
