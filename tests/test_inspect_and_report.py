import json
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import read_metrics, train_arguments
from PIL import Image

from normzoo.experiments.lr_range import read_ramp
from normzoo.reports.figures import heat_map_figure, inspection_figure
from normzoo.reports.runs import read_runs
from normzoo.runs.folder import RunFolder
from normzoo.stability.outcome import FailureDetector, Prior
from normzoo.stability.probes import PROBES


def inspect(cli, *arguments):
    output = cli("inspect", *arguments, "--out=look", "--images=4")
    assert Image.open("look/inspect.png").width > 500
    return json.loads(Path("look/inspect.json").read_text()), output


@pytest.mark.draws
def test_inspect_compares_variants_of_a_named_model(cli):
    comparisons = ["--compare", "model.placement=pre,post", "--compare=model.gate=none,rezero"]
    result, output = inspect(cli, "vit_slim_patch8_32_nz", *comparisons, "--no-sharpness")
    variants = result["variants"]
    assert [variant["starts_as_identity"] for variant in variants.values()] == ["no", "yes", "no", "no"]
    pre, post = variants["placement=pre gate=none"], variants["placement=post gate=none"]
    assert post["by_depth"]["stream_rms"]["median"] == pytest.approx([1] * 12, abs=1e-3)
    assert pre["by_depth"]["stream_rms"]["min"][0] < pre["by_depth"]["stream_rms"]["max"][0]
    assert pre["parameters"] == sum(p.numel() for p in timm.create_model("vit_slim_patch8_32_nz").parameters())
    multiplications = 16 * 192 * 64 + 12 * 17 * (12 * 64**2 + 2 * 17 * 64) + 64 * 10
    assert pre["flops_per_image"] == 2 * multiplications
    assert ["blocks.*.attn_res.sum", "layernorm", "12"] in [line.split()[:3] for line in output.splitlines()]


def test_inspect_a_config_with_a_refused_variant_and_the_ramp(cli):
    options = ["--compare=model.norm=layernorm,none", "--model.placement=deepnorm", "--model.depth=1", "--seeds=1"]
    result, output = inspect(cli, "--config=quickstart", *options, "--lr-range", "--lr-steps=120")
    (variant,) = result["variants"].values()
    assert "grow exponentially" in result["refused"]["norm=none"] and "Left out norm=none" in output
    assert variant["sharpness"] > 0 and variant["loss"] == pytest.approx(math.log(10), abs=0.3)
    assert 1e-4 < variant["lr_range"]["lowest_loss_at"] < variant["lr_range"]["breaks_at"] < 10


@pytest.mark.parametrize("name", ["dit_micro_8_nz", "convnext_micro_nz", "cait_slim_patch8_32_nz", "resnet10t"])
def test_inspect_other_families(name, cli):
    result, _ = inspect(cli, name, "--model.img_size=32", "--seeds=1", "--no-sharpness")
    assert result["variants"][name]["flops_per_image"] > 1e6
    assert (result["variants"][name]["starts_as_identity"] == "yes") == (name.startswith(("dit", "resnet")))


def test_inspect_refusals(cli):
    assert "needs data" in cli("inspect", "vit_slim_patch8_32_nz", "--lr-range", code=2)
    assert "Name a model" in cli("inspect", code=2)
    assert "'res-post'" in cli("inspect", "vit_slim_patch8_32_nz", "--compare=model.placement=pre,respots", code=2)


def test_reading_a_ramp():
    def read(*losses, prior=2):
        result = read_ramp(list(range(1, len(losses) + 1)), list(losses), window=1, prior_loss=prior)
        return result["lowest_loss_at"], result["breaks_at"]

    assert read(2, 1.5, 3, 1, 1.4, 1.6, 9) == (4, 6)  # the spike at 3 recovered
    assert read(2, 2, 2, 3, 5, math.inf) == (None, 5)
    assert read(2, 1.5, 1) == (3, None)
    assert read(4, 2.5, 1, 2, 2, 2, 9) == (3, 4)  # back at guessing, though still far below its start
    assert read(1, 0.5, 0.2, 0.5, 0.9, prior=0.17) == (3, 5)  # too slow to reach the prior


def test_a_level_stream_is_not_drawn_as_its_rounding_errors(cli):
    result, _ = inspect(cli, "vit_slim_patch8_32_nz", "--model.placement=post", "--seeds=1", "--no-sharpness")
    (stream,) = [axes for axes in inspection_figure(result["variants"]).axes if axes.get_ylabel() == "stream RMS"]
    low, high = stream.get_ylim()
    assert low < 0.999 and high > 1.001


def test_a_short_run_has_learned_only_if_it_ends_below_the_prior():
    def has_learned(losses, prior_losses):
        detector = FailureDetector(Prior("guessing", 2, None, "loss", torch.ones(1)), 200)
        for loss, prior_loss in zip(losses, prior_losses, strict=True):
            detector.add(loss, prior_loss, 1.0, False)
        return detector.beats_prior({})

    assert has_learned([9] * 60 + [1.9, 2] * 10, [2] * 80)
    assert not has_learned([1] * 60 + [1.99] * 20, [2] * 80)
    assert not has_learned([2] * 60 + [1.5] * 20, [2] * 60 + [1.5] * 20)  # easy batches
    assert not has_learned([2] * 60 + [1.4, 2.5] * 10, [2] * 80)  # noise


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_reports_are_self_contained_and_keep_names_as_text(cli):
    odd = r"<b>$\oops$ & _x"
    cli(*train_arguments("good", "--log.report=true", "--model.depth=3", "--log.name=<script>alert(1)</script>"))
    cli(*train_arguments(odd, "--model.norm=none", "--optim.name=sgd", "--optim.lr=1e9", "--optim.clip_grad=0"))
    cli("report", "good", odd)
    single, both = Page("good/report.html"), Page("report.html")
    for page in (single, both):
        assert not page.tags & {"b", "script", "link"} and "<script>alert(1)</script>" in page.text
        assert len(page.sources) >= 2 and all(source.startswith("data:image/png") for source in page.sources)
    assert odd in both.text and "Diverged at step" in both.text and "optim.name" in both.text
    assert "not a run folder" in cli("report", "nowhere", code=2)

    figure, lines = heat_map_figure(*read_runs([RunFolder(Path("good").absolute())])), read_metrics("good")
    (panel,) = [axes for axes in figure.axes if axes.get_title() == PROBES["grad_norm"].title]
    expected = [[line[f"blocks/grad_norm/0{block}"] for line in lines] for block in range(3)]
    assert np.array_equal(panel.images[0].get_array(), expected)
    assert {key.split("/")[1] for key in lines[0] if key.startswith("blocks/")} <= set(PROBES.names())
