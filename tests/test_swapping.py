"""Swapping the norms of stock and pretrained models: by hand, and in a run."""

import copy
import json
import re

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import images, load_exported, randomize, read_summary, tiny, train_arguments
from test_resume import assert_identical, terminated_at
from timm.models._hub import save_for_hf
from torch import nn
from torch.testing import assert_close

import normzoo

STOCK_VIT = ["--model.name=vit_tiny_patch16_224", "--model.embed_dim=12", "--model.in_chans=1"]


def kinds(model):
    return {row.site: row.kind for row in normzoo.describe(model).norms}


def stock_vit():
    return timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=12, depth=2)


@pytest.mark.cpu
def test_a_stock_model_trains_exports_reloads_and_resumes_with_another_norm(cli):
    options = [*STOCK_VIT, "--model.norm=DyT", "--model.swap=blocks.*.norm1,norm", "--resume"]
    cli(*train_arguments("whole", *options))
    swapped = [site for site, kind in kinds(load_exported("whole")).items() if kind == "dyt"]
    assert swapped == ["blocks.0.norm1", "blocks.1.norm1", "norm"]
    loss = read_summary("whole")["val/loss"]
    assert json.loads(cli("eval", "whole"))["val/loss"] == loss
    with terminated_at(3):
        cli(*train_arguments("parts", *options), code=130)
    assert json.loads(cli("eval", "parts", "--step=3"))["step"] == 3
    cli(*train_arguments("parts", *options))
    assert_identical("parts", "whole")
    cli(*train_arguments("tuned", *options, "--model.pretrained=whole"))
    assert read_summary("tuned")["val/loss_init"] == loss


def test_a_run_says_how_far_a_swap_moved_the_pretrained_features(cli, caplog):
    cli(*train_arguments("first", *STOCK_VIT))
    cli(*train_arguments("run", *STOCK_VIT, "--model.pretrained=first", "--model.norm=dyt"))
    assert re.search(r"5 trained norms for dyt moved the features by \d\d% .* on 13 images\.", caplog.text)
    assert "model.norm" in cli(*train_arguments("no", *STOCK_VIT, "--model.swap=layernorm"), code=2)
    assert "The kinds are layernorm" in cli(
        *train_arguments("no", *STOCK_VIT, "--model.norm=dyt", "--model.swap=batchnorm"), code=2
    )


@torch.no_grad()
def test_the_reported_shift_is_that_of_the_pooled_features(caplog):
    normzoo.swap_norms(stock_vit(), "dyt")
    assert not caplog.text  # nothing was trained, so nothing is lost
    model, x = randomize(stock_vit()), torch.randn(3, 3, 32, 32)
    before = model.forward_features(x)[:, 0]
    normzoo.swap_norms(copy.deepcopy(model), "layernorm")
    assert "by 0% of their size" in caplog.text and "of noise" in caplog.text
    after = normzoo.swap_norms(model, "dyt", images=x).forward_features(x)[:, 0]
    assert f"by {(after - before).norm() / before.norm():.0%} of" in caplog.text and model.training
    assert f"is {F.cosine_similarity(before, after).mean():.2f}, on 3 images." in caplog.text


def test_swaps_by_name_and_by_kind_are_saved_with_a_stock_model():
    model = normzoo.swap_norms(timm.create_model("resnet10t", num_classes=3), "groupnorm", groups=2, only="layer4")
    model = normzoo.swap_norms(model, "rmsnorm", only=["BatchNorm"])
    assert {(site.startswith("layer4"), kind) for site, kind in kinds(model).items()} == {
        (True, "groupnorm"),
        (False, "rmsnorm"),
    }
    save_for_hf(randomize(model, 0.05), "saved", safe_serialization=True)
    x = torch.randn(2, 3, 64, 64)
    assert torch.equal(timm.create_model("local-dir:saved", pretrained=True)(x), model(x))
    first, second = (normzoo.swap_norms(stock_vit(), "affine", only=f"blocks.{index}") for index in (0, 1))
    with pytest.raises(RuntimeError, match="norms_swapped_to_affine"):
        first.load_state_dict(second.state_dict())


def test_a_zoo_model_takes_the_partial_swaps_that_its_options_can_describe():
    model = normzoo.swap_norms(tiny("vit", qk_norm="rmsnorm", norm_eps=1e-3), "dyt", only="layernorm")
    expected = tiny("vit", norm="dyt", qk_norm="rmsnorm", norm_eps=1e-3)
    assert kinds(model) == kinds(expected) and model.stamp() == expected.stamp()
    with pytest.raises(ValueError, match="could not be saved"):
        normzoo.swap_norms(model, "derf", only="blocks.0")


def test_resmlps_affine_is_a_norm():
    model = randomize(timm.create_model("resmlp_12_224", img_size=32).double(), 0.05)
    swapped, x = normzoo.swap_norms(copy.deepcopy(model), "affine"), torch.randn(2, 3, 32, 32).double()
    assert list(kinds(swapped).values()) == ["affine"] * 25
    assert_close(swapped(x), model(x))


@torch.no_grad()
def test_torchs_encoder_uses_the_new_norm_in_evaluation_too():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    normzoo.swap_norms(encoder, "dyt")
    x, padding = torch.randn(2, 5, 8), torch.arange(5).expand(2, 5) > 3
    for mask in (None, padding):
        assert_close(encoder.eval()(x, src_key_padding_mask=mask), encoder.train()(x, src_key_padding_mask=mask))


class Greek(nn.Module):
    def __init__(self, dim, eps=1e-6):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(1, dim)), nn.Parameter(torch.zeros(1, dim))

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-6) * self.gamma + self.beta


class ZeroCentered(nn.LayerNorm):
    def reset_parameters(self):
        nn.init.zeros_(self.weight), nn.init.zeros_(self.bias)

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], 1 + self.weight, self.bias)


def by_swap(source, norm):
    return normzoo.swap_norms(copy.deepcopy(source), norm)


def by_transfer(source, norm, **options):
    model = tiny("vit", norm=norm, transfer=True, **options)
    model.load_state_dict(source.state_dict())
    return model


@pytest.mark.parametrize(
    "factory", [lambda dim: nn.LayerNorm(dim, 1e-6), Greek, lambda dim: nn.Sequential(nn.LayerNorm(dim, 1e-6))]
)
def test_a_plugin_that_is_layernorm_keeps_the_function_by_either_route(factory, own_registries):
    normzoo.register_norm("mine")(factory)
    zoo, stock, x = randomize(tiny("vit")), randomize(stock_vit()), torch.randn(2, 3, 32, 32)
    for route in (by_swap, by_transfer):
        assert_close(route(zoo, "mine")(images()), zoo(images()))
    assert_close(by_swap(stock, "mine")(x), stock(x))
    assert_close(by_swap(by_swap(zoo, "mine"), "layernorm")(images()), zoo(images()))


@pytest.mark.parametrize("route", [by_swap, by_transfer])
def test_a_plugins_weight_that_starts_at_zero_is_not_taken_for_a_gain(route, own_registries, caplog):
    normzoo.register_norm("mine")(ZeroCentered)
    source = randomize(tiny("vit"))
    model = route(source, "mine")
    assert not model.norm.weight.any() and torch.equal(model.norm.bias, source.norm.bias)
    assert "blocks.*.attn_res.before.weight" in caplog.text.partition("Not carried over:")[2].splitlines()[0]
    assert torch.equal(route(randomize(model), "mine").norm.weight, model.norm.weight)


def test_a_swap_keeps_a_norms_other_tensors_unless_their_initial_value_is_given():
    source = randomize(tiny("vit", norm="dyt"))
    source.norm.bias.requires_grad_(False)
    derf = by_swap(source, "derf")
    assert derf.norm.alpha == source.norm.alpha != 0.5 and derf.norm.weight.requires_grad
    assert not derf.norm.bias.requires_grad
    assert normzoo.swap_norms(source, "dyt", norm_args={"alpha_init": 2}).norm.alpha == 2

    model, x = randomize(timm.create_model("test_resnet"), 0.05), torch.randn(4, 3, 32, 32)
    model(x)
    assert_close(by_swap(model.eval(), "batchnorm")(x), model(x))
