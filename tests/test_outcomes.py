"""Real runs that fail, or only seem to, are classified rightly."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import before_each_step, read_metrics, read_summary, train_arguments
from sklearn.datasets import load_digits

from normzoo.config.schedule import Schedule
from normzoo.stability.history import History
from normzoo.tasks.objectives import best_multiple_mse, ddpm_losses, flow_losses
from normzoo.training.state import TrainState

ADAMW = ["--optim.name=adamw", "--optim.clip_grad=0", "--train.batch_size=32", "--data.val_size=200"]
TASKS = {
    "classification": ("quickstart", [*ADAMW, "--model.embed_dim=32"]),
    "diffusion": (
        "dit_digits",
        [*ADAMW, "--model.embed_dim=32", "--model.patch_size=4", "--diffusion.grid_per_class=0", "--train.ema=none"],
    ),
}
each_task = pytest.mark.parametrize("task", TASKS)


@pytest.fixture
def train(cli):
    def run(task, *overrides, out="run"):
        config, options = TASKS[task]
        output = cli(*train_arguments(out, *options, *overrides, config=config))
        return read_summary(out), output

    return run


def with_rates(monkeypatch, rate_at):
    usual = Schedule.lr
    monkeypatch.setattr(Schedule, "lr", lambda self, step: rate_at(step) or usual(self, step))


def losses(run="run"):
    return np.array([line["train/loss"] for line in read_metrics(run)])


@each_task
@pytest.mark.cpu
def test_a_blow_up_stops_at_once_and_can_be_replayed(task, train, cli, monkeypatch):
    with_rates(monkeypatch, lambda step: 1e6 * (step > 45))
    summary, output = train(task, "--model.norm=none", "--train.steps=200", "--train.checkpoint_every=20")
    post_mortem = summary["post_mortem"]
    assert (summary["status"], summary["val/loss"]) == ("diverged", None) and 45 < summary["step"] < 50
    assert post_mortem["layer"].startswith("blocks.") and post_mortem["layer"] in output
    assert "there is no norm" in post_mortem["risks"][0] and "normzoo diagnose" in output
    assert post_mortem["last_good_checkpoint"] == "checkpoints/step-00000040.pt"

    cli(*shlex.split(output.partition("every step probed: normzoo ")[2]), "--out=again")
    replayed = read_metrics("again")
    assert [line["train/loss"] for line in replayed] == [line["train/loss"] for line in read_metrics("run")]
    assert all("monitor/stream_rms" in line for line in replayed[40:45])
    checkpoint = f"--replay=run/{post_mortem['last_good_checkpoint']}"
    assert "optim.lr" in cli("train", "--config=run/config.yaml", checkpoint, "--optim.lr=1", code=2)


def test_without_a_good_checkpoint_the_replay_starts_from_the_beginning(train, cli, monkeypatch):
    with_rates(monkeypatch, lambda step: {20: 1.0, 30: 1e9}.get(step, 1e-12 * (step > 20)))
    summary, output = train("classification", "--model.norm=none", "--train.steps=200")
    assert summary["step"] > 30 and losses()[25] > 3 * losses()[0] and "not finite" in output
    assert summary["post_mortem"]["last_good_checkpoint"] is None
    cli(*shlex.split(output.partition("every step probed: normzoo ")[2]), "--out=again")
    assert all("monitor/stream_rms" in line for line in read_metrics("again")[:30])


@each_task
def test_an_explosion_without_a_nan(task, train, monkeypatch):
    with_rates(monkeypatch, lambda step: {"classification": 30, "diffusion": 0.5}[task] if step == 1 else 1e-12)
    summary, _ = train(task, "--optim.weight_decay=0", "--train.steps=300")
    assert summary["status"] == "diverged" and summary["step"] < 150 and np.isfinite(losses()).all()
    assert summary["post_mortem"]["signal"] is not None


@each_task
def test_a_collapse_is_found_and_may_be_stopped_early(task, train):
    rate = {"classification": 0.2, "diffusion": 0.1}[task]  # these collapse at every seed; higher ones may diverge
    options = ["--model.placement=post", "--model.depth=4", f"--optim.lr={rate}", "--optim.warmup_steps=0"]
    summary, output = train(task, *options, "--train.steps=120")
    assert (summary["status"], summary["step"]) == ("collapsed", 120) and "Collapsed at step 120" in output
    assert summary["post_mortem"]["layer"].startswith("blocks.") and summary["val/loss"] is not None
    summary, _ = train(task, *options, "--train.steps=120", "--monitor.stop_collapsed_after=20", out="early")
    assert summary["status"] == "collapsed" and summary["step"] < 120


def test_the_last_good_checkpoint_outlives_later_ones(train, monkeypatch):
    with_rates(monkeypatch, lambda step: 0.3 * (50 < step < 80))
    summary, _ = train("classification", "--model.placement=post", "--train.steps=160", "--train.checkpoint_every=25")
    assert summary["status"] == "collapsed"
    assert summary["post_mortem"]["last_good_checkpoint"] == "checkpoints/step-00000050.pt"
    assert Path("run/checkpoints/step-00000050.pt").exists()


@each_task
def test_a_spike_that_recovers(task, train, monkeypatch):
    with_rates(monkeypatch, lambda step: {"classification": 0.5, "diffusion": 0.08}[task] * (step == 100))
    summary, _ = train(task, "--train.steps=400", "--optim.lr=5e-3")
    assert losses()[100:110].max() > 2.5 * losses()[90:100].mean()
    assert (summary["status"], summary["beats_prior"]) == ("completed", True) and summary["train/spike_score"] > 0


def test_a_spike_between_probes_that_does_not_recover_is_in_the_post_mortem(train, monkeypatch):
    with_rates(monkeypatch, lambda step: 0.5 if step == 90 else 1e-9 * (step > 90))
    summary, _ = train("diffusion", "--train.steps=200", "--optim.lr=5e-3")
    (jump,) = [finding for finding in summary["post_mortem"]["findings"] if finding["signal"] == "train/loss"]
    assert (jump["step"], jump["layer"]) == (91, "blocks.0")


@each_task
def test_a_slow_start(task, train, monkeypatch):
    with_rates(monkeypatch, lambda step: 1e-7 * (step < 130))
    summary, _ = train(task, "--train.steps=330", "--optim.schedule=constant", "--optim.lr=5e-3")
    assert losses()[110:129].mean() > 0.95 * losses()[:20].mean()
    assert (summary["status"], summary["beats_prior"]) == ("completed", True)


def test_a_run_that_is_still_on_its_way_down_has_not_collapsed(train):
    summary, output = train("diffusion", "--train.steps=80", "--optim.lr=1e-3")
    assert (summary["status"], summary["beats_prior"]) == ("completed", False) and "too early" in output


def test_overfitting_is_no_failure(train):
    options = ["--data.train_size=10", "--train.batch_size=10", "--train.label_smoothing=0", "--augment.mixup=0"]
    summary, _ = train("classification", *options, "--train.steps=150", "--optim.lr=0.01")
    assert summary["val/loss"] > summary["val/loss_prior"] and summary["status"] == "completed"


def with_loss_scaler(monkeypatch, **options):
    prepare = TrainState.__init__

    def with_scaler(self, *arguments):
        accelerator = arguments[-1]
        accelerator.scaler = torch.amp.GradScaler("cpu", **options)
        monkeypatch.setattr(
            accelerator, "unscale_gradients", lambda: accelerator.scaler.unscale_(self.optimizer.optimizer)
        )
        prepare(self, *arguments)

    monkeypatch.setattr(TrainState, "__init__", with_scaler)


@pytest.mark.parametrize(("steps", "last_step"), [(60, 10 + 16), (20, 20)])
def test_gradients_that_stay_nan_under_the_loss_scaler_are_a_divergence(steps, last_step, train, monkeypatch):
    with_loss_scaler(monkeypatch)  # it starts at 2^16, and halves at each skip

    def plant(step, state, examples):
        if step == 10:
            state.model.blocks[0].mlp.fc2.weight.register_hook(lambda gradient: gradient * torch.nan)

    with before_each_step(plant):
        summary, _ = train("classification", f"--train.steps={steps}")
    assert (summary["status"], summary["step"]) == ("diverged", last_step)


def test_steps_that_the_loss_scaler_skips_are_counted_and_no_failure(train, monkeypatch):
    with_loss_scaler(monkeypatch, init_scale=2.0**127, backoff_factor=2.0**-60)
    summary, _ = train("classification", "--train.steps=60")
    assert (summary["status"], summary["train/skipped_steps"], summary["beats_prior"]) == ("completed", 1, True)


@each_task
@pytest.mark.parametrize(
    ("where", "signal"), [("mlp.fc1", "stream_max"), ("attn.qkv", "attn_max_logit"), (None, "grad_norm")]
)
def test_a_planted_nan_is_traced_to_its_block(task, where, signal, train):
    def plant(step, state, examples):
        block = state.model.blocks[2]
        if step == 7 and where:
            block.get_submodule(where).weight.data[0, 0] = torch.nan
        elif step == 7:
            block.mlp.fc2.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * torch.nan,))

    with before_each_step(plant):
        summary, _ = train(task, "--model.depth=4", "--train.steps=50", "--monitor.every=off")
    assert [summary["post_mortem"][key] for key in ("step", "layer", "signal")] == [7, "blocks.2", signal]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.cpu
def test_losses_are_bit_identical_with_the_monitor_on_and_off(precision, train):
    options = ["--model.norm=batchnorm", "--model.drop_path_rate=0.3", "--train.grad_checkpointing=true"]
    options += [f"--train.precision={precision}", "--train.steps=4"]
    off, _ = train("classification", *options, "--monitor.every=off", out="off")
    on, _ = train("classification", *options, "--monitor.every=1", "--monitor.sharpness=true", out="on")
    assert losses("on").tolist() == losses("off").tolist() and on["val/loss"] == off["val/loss"]
    assert all(line["monitor/sharpness_adam"] > 0 for line in read_metrics("on"))
    assert not any(key.startswith(("monitor", "blocks")) for line in read_metrics("off") for key in line)


def test_clipped_steps_are_counted(train):
    train("classification", "--optim.clip_grad=1.5", "--train.steps=30")
    lines = read_metrics("run")
    assert 0 < lines[-1]["train/clipped_steps"] == sum(line["train/grad_norm"] > 1.5 for line in lines) < 30


@pytest.mark.parametrize(("objective", "losses_of"), [("ddpm", ddpm_losses), ("flow", flow_losses)])
@pytest.mark.parametrize("level", [0.1, 0.4, 0.8])
def test_the_diffusion_prior_is_the_least_squares_multiple(objective, losses_of, level):
    clean = torch.tensor(load_digits().images[:, None] / 8 - 1)
    noise, uniform = torch.randn_like(clean), torch.full((len(clean),), level, dtype=torch.float64)
    low, middle, high = (
        losses_of(lambda x, t, c=c: c * x, clean, noise, uniform)["mse"].mean().item() for c in (-1, 0, 1)
    )
    least = middle - (high - low) ** 2 / (8 * (high + low - 2 * middle))  # the vertex of the parabola
    assert best_multiple_mse(objective, clean.square().mean().item(), uniform)[0].item() == pytest.approx(
        least, rel=0.02
    )


def test_the_history_does_not_grow_with_the_run():
    history, sizes = History.for_run(20_000), []
    for step in range(1, 5001):
        history.add(1 / step, 2.0, 1.0, False)
        if step in (1500, 5000):
            sizes.append(len(json.dumps(history.state())))
    assert sizes[1] < 1.1 * sizes[0]
