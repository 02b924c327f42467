"""What a run scores at its start, when it fails, and against the prior."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_metrics, read_summary, train_arguments
from PIL import Image

import normzoo

DEEPNORM = ["--model.placement=deepnorm", "--model.init=xavier"]
DIVERGING = ["--optim.name=sgd", "--optim.lr=1e30"]


class PowerNorm(torch.nn.Module):
    """Keeps running statistics in its own way."""

    def __init__(self, dim):
        super().__init__()
        self.register_buffer("power", torch.ones(dim))

    def forward(self, x):
        power = x.square().flatten(0, -2).mean(0) if self.training else self.power
        if self.training:
            self.power = 0.8 * self.power + 0.2 * power.detach()
        return x / (power + 1e-5).sqrt()


@pytest.mark.parametrize("norm", ["actnorm", "batchnorm", "power"])
def test_the_initial_loss_is_taken_once_the_norm_has_statistics(norm, cli, own_registries):
    normzoo.register_norm("power")(PowerNorm)
    cli(*train_arguments("run", "--model.depth=12", *DEEPNORM, f"--model.norm={norm}", *DIVERGING))
    summary = read_summary("run")
    assert summary["status"] == "diverged"
    assert summary["objective"] == pytest.approx(read_metrics("run")[0]["train/loss"], abs=0.2)


def test_a_diverged_fine_tune_scores_the_prior_and_keeps_its_pretrained_statistics(cli):
    cli(*train_arguments("first", "--train.steps=40", "--model.norm=batchnorm"))
    cli(*train_arguments("run", "--model.pretrained=first", *DIVERGING))
    summary = read_summary("run")
    assert summary["val/loss_init"] == read_summary("first")["val/loss"] < 2
    assert (summary["status"], summary["objective"]) == ("diverged", pytest.approx(math.log(10)))
    assert read_metrics("run")[-1]["objective"] == summary["objective"]


def grey_images(**counts):
    """Returns the overrides for copies of one image, with so many in each class of each split."""
    for split, sizes in counts.items():
        for label, size in enumerate(sizes):
            Path("grey", split, str(label)).mkdir(parents=True)
            for index in range(size):
                Image.new("L", (4, 4), 128).save(f"grey/{split}/{label}/{index}.bmp")
    data = ["--data.name=folder", "--data.root=grey", "--data.val_size=none", "--data.max_overlap=1"]
    return [*data, "--model.img_size=4", "--model.embed_dim=8", "--model.depth=1", "--monitor.every=off"]


def test_nothing_beats_the_prior_on_images_that_are_all_alike(cli):
    options = [*grey_images(train=(360, 40)), "--train.steps=100", "--optim.lr=0.03", "--train.eval_every=100"]
    for seed in range(4):
        cli(*train_arguments(seed, *options, f"--seed={seed}"))
        assert (read_summary(str(seed))["status"], read_summary(str(seed))["beats_prior"]) == ("collapsed", False)


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        ([1] * 100, [1] * 20, math.log(100)),  # the validation labels' own entropy is ln 20
        ((90, 10), (45, 5), -(0.9 * math.log(0.9) + 0.1 * math.log(0.1))),
        ((90, 10), (25, 25), math.log(2)),
        ((50, 50), (180, 20), -(0.9 * math.log(179.5 / 200) + 0.1 * math.log(19.5 / 200))),
    ],
)
def test_the_priors_loss_is_that_of_the_best_blind_guess(train, val, expected, cli):
    cli(*train_arguments("run", *grey_images(train=train, val=val), "--train.steps=1"))
    summary = read_summary("run")
    assert summary["val/loss_prior"] == pytest.approx(expected) and not summary["beats_prior"]
    assert summary["val/gain"] == pytest.approx(expected - summary["val/loss"])


def test_the_update_ratio_is_reported_from_the_peak_learning_rate(cli):
    cli(*train_arguments("runs/run", "--train.steps=12", "--optim.warmup_steps=3"))
    lines, summary = read_metrics("runs/run"), read_summary("runs/run")
    peak = lines[3]  # the decay starts from the peak
    assert peak["lr"] == 3e-3 and peak["monitor/update_ratio"] > 10 * lines[-1]["monitor/update_ratio"]
    assert (summary["monitor/update_ratio"], summary["update_ratio_step"]) == (peak["monitor/update_ratio"], 4)
    cli("report", "runs")
    blocks = np.genfromtxt("runs/report-blocks.csv", delimiter=",", names=True)
    assert blocks["update_ratio"].tolist() == [peak[f"blocks/update_ratio/0{block}"] for block in range(2)]
    assert blocks["stream_rms"].tolist() == [lines[-1][f"blocks/stream_rms/0{block}"] for block in range(2)]


@pytest.mark.parametrize("model", [[], ["--proxy=2"]])
def test_the_gradients_at_initialisation_are_reported_as_they_were_before_clipping(model, cli):
    for name, limit in (("free", 0), ("clipped", 0.01)):
        cli(*train_arguments(f"runs/{name}", "--train.steps=3", f"--optim.clip_grad={limit}", *model))
    free, clipped = (
        [read_metrics(f"runs/{n}")[0][f"blocks/grad_norm/0{b}"] for b in (0, 1)] for n in ("free", "clipped")
    )
    assert max(clipped) < min(free) / 2
    assert list(normzoo.load_sweep("runs").blocks.grad_norm_init) == pytest.approx(free * 2, rel=1e-3)
