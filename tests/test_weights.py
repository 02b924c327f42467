"""Saving and loading: options survive, and weights never land in a model of another design."""

import json
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from helpers import FAMILIES, images, randomize, tiny
from timm.models._hub import save_for_hf
from torch.testing import assert_close

from normzoo import WeightsMismatchError


def save(model):
    save_for_hf(model, "saved", safe_serialization=True)
    return "saved/model.safetensors"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"norm": "actnorm", "placement": "mix", "gate": "rezero", "gate_init": 0.5, "stream_norm_every": 2},
        {"norm": "groupnorm", "norm_groups": 2, "norm_eps": 0.1, "placement": "deepnorm", "final_norm": "dyt"},
        {"norm_layer": "rmsnorm", "init_values": 0.3, "init": "t-fixup", "embed_norm": True},
    ],
)
def test_options_survive_local_dir(family, options):
    model = randomize(tiny(family, **options))
    model(images())
    save(model.eval())
    loaded = timm.create_model("local-dir:saved", pretrained=True).eval()
    assert loaded.design == model.design
    assert torch.equal(loaded(images()), model(images()))


ROUTES = {
    "load_state_dict": lambda f, file, o: tiny(f, **o).load_state_dict(timm.models.load_state_dict(file), strict=False),
    "checkpoint_path": lambda f, file, o: tiny(f, checkpoint_path=file, **o),
    "new head": lambda f, file, o: tiny(f, pretrained=True, pretrained_cfg_overlay={"file": file}, num_classes=7, **o),
    "local-dir": lambda f, file, o: timm.create_model("local-dir:saved", pretrained=True, **o),
    "features": lambda f, file, o: timm.create_model("local-dir:saved", pretrained=True, features_only=True, **o),
    "nested": lambda f, file, o: torch.nn.Sequential(tiny(f, **o)).load_state_dict(
        {f"0.{key}": value for key, value in timm.models.load_state_dict(file).items()}, strict=False
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "change", [{"placement": "ln-scaling"}, {"norm": "affine"}, {"norm_eps": 0.1}, {"act_layer": "relu"}]
)
def test_another_design_is_refused_even_where_all_keys_match(route, family, change):
    file = save(tiny(family, placement="pre"))
    with pytest.raises(WeightsMismatchError, match=f"{next(iter(change))} is .* transfer=True"):
        ROUTES[route](family, file, {"placement": "pre"} | change)


def test_initial_values_and_an_explicit_default_eps_are_no_difference():
    source = tiny("cait", gate_init=0.5, init="xavier")
    model = tiny("cait", norm_eps=1e-6)
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(images()), source(images()))


def test_unstamped_weights_are_the_twins():
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
    twin = timm.create_model("vit_tiny_patch16_224", **sizes).state_dict()
    for options in (
        {"placement": "ln-scaling"},
        {"norm": "affine"},
        {"qk_norm": "layernorm-noaffine"},
        {"gate": "rezero"},
    ):
        with pytest.raises(WeightsMismatchError):
            tiny("vit", **options).load_state_dict(twin, strict=False)
    gated = timm.create_model("vit_tiny_patch16_224", init_values=0.1, **sizes).state_dict()
    with pytest.raises(WeightsMismatchError, match=r"no place for blocks\.\*\.attn\.gate"):
        tiny("vit").load_state_dict(gated, strict=False)


def test_missing_backbone_keys_raise_and_change_nothing():
    model = tiny("vit")
    before = model(images())
    weights = {key.replace("blocks.1", "layers.1"): value for key, value in tiny("vit").state_dict().items()}
    with pytest.raises(WeightsMismatchError, match=r"they lack blocks\.1"):
        model.load_state_dict(weights, strict=False)
    assert torch.equal(model(images()), before)


def test_transfer_lists_what_it_left_and_is_not_saved(caplog):
    source = randomize(tiny("vit"))
    save(source)
    model = timm.create_model("local-dir:saved", pretrained=True, placement="post", transfer=True)
    assert torch.equal(model.blocks[1].mlp.fc2.weight, source.blocks[1].mlp.fc2.weight)
    not_carried, fresh = caplog.text.split("Not carried over:")[1].split("Left as initialised:")
    assert "blocks.*.attn_res.before.weight" in not_carried and "blocks.*.attn_res.sum.weight" in fresh
    with pytest.raises(WeightsMismatchError):
        model.load_state_dict(source.state_dict())
    save(model)
    assert "transfer" not in json.loads(Path("saved/config.json").read_text())["model_args"]


def test_timms_ema_and_a_cast_checkpoint_keep_the_stamp():
    model = tiny("vit", placement="post")
    ema = timm.utils.ModelEmaV3(model, decay=0.5)
    ema.update(randomize(model), step=5)
    model.load_state_dict({key: value.double() for key, value in ema.module.state_dict().items()})
    assert_close(model(images()), ema.module(images()))


def test_a_new_pooling_survives_saving():
    model = randomize(tiny("vit"))
    model.reset_classifier(3, "avg")
    save(model)
    assert torch.equal(timm.create_model("local-dir:saved", pretrained=True)(images()), model(images()))


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        ({}, {"registers": 3}),  # 5 positions less 4 prefixes would pass for a grid of one patch
        ({"registers": 5}, {}),
        ({"registers": 2}, {"registers": 1}),
        ({}, {"class_token": False, "global_pool": "avg"}),
        ({"no_embed_class": True}, {"registers": 2}),
        ({"registers": 2}, {"no_embed_class": True}),
    ],
)
def test_patches_keep_their_positions_when_other_tokens_come_or_go(saved, own):
    source = randomize(tiny("vit", **saved))
    loading = {"pretrained": True, "pretrained_cfg_overlay": {"file": save(source), "num_classes": 5}, **own}
    with pytest.raises(WeightsMismatchError):
        tiny("vit", **loading)
    model = tiny("vit", transfer=True, **loading)
    assert torch.equal(model.pos_embed[:, -4:], source.pos_embed[:, -4:])
    if not {"class_token", "no_embed_class"} & {*saved, *own}:
        assert torch.equal(model.pos_embed[:, 0], source.pos_embed[:, 0])


@pytest.mark.parametrize(
    ("given", "count"), [({}, 4), ({"registers": 0}, 0), ({"registers": 2}, 2), ({"reg_tokens": 1}, 1)]
)
def test_registers_replace_the_twins(given, count):
    model = timm.create_model("vit_small_patch14_reg4_dinov2_nz", depth=1, img_size=28, **given)
    assert model.design.registers == count and model.forward_features(torch.zeros(1, 3, 28, 28)).shape[1] == 5 + count


def test_one_schemes_weights_are_not_transferred_as_anothers():
    source, model = randomize(tiny("vit", residual="hyper-connections")), tiny("vit", residual="mhc", transfer=True)
    before = model.blocks[0].attn_res.connection.mix.clone()
    model.load_state_dict(source.state_dict())
    assert torch.equal(model.blocks[0].attn_res.connection.mix, before)
    assert torch.equal(model.blocks[0].attn.qkv.weight, source.blocks[0].attn.qkv.weight)


@pytest.mark.parametrize("pick", [lambda key: f"backbone.{key}", lambda key: key.replace("blocks", "layers")])
def test_a_transfer_that_fills_no_block_is_refused_and_not_advised(pick):
    weights = {pick(key): value for key, value in tiny("vit").state_dict().items()}
    for transfer in (False, True):
        with pytest.raises(WeightsMismatchError, match="they lack") as refusal:
            tiny("vit", transfer=transfer).load_state_dict(weights)
        assert "transfer=True" not in str(refusal.value)


class Pointwise(torch.nn.Module):
    """DyT and Derf, with their authors' names."""

    def __init__(self, dim, norm, **placement):
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.ones(1))
        self.shift = torch.nn.Parameter(torch.zeros(1)) if norm == "derf" else None
        self.weight, self.bias = torch.nn.Parameter(torch.ones(dim)), torch.nn.Parameter(torch.zeros(dim))

    def forward(self, x):
        squashed = torch.tanh(self.alpha * x) if self.shift is None else torch.erf(self.alpha * x + self.shift)
        return self.weight * squashed + self.bias


@pytest.mark.parametrize(("norm", "other"), [("dyt", "layernorm"), ("derf", "dyt")])
def test_unstamped_weights_have_the_norm_that_their_keys_show(norm, other):
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
    twin = randomize(timm.create_model("vit_tiny_patch16_224", norm_layer=partial(Pointwise, norm=norm), **sizes))
    model = tiny("vit", norm=norm)
    model.load_state_dict(twin.state_dict())
    assert_close(model(images()), twin(images()))
    with pytest.raises(WeightsMismatchError, match=f"norm is '{norm}' in the weights and '{other}' in the model"):
        tiny("vit", norm=other).load_state_dict(twin.state_dict())
    gains_alone = timm.create_model("vit_tiny_patch16_224", norm_layer="rmsnorm", **sizes).state_dict()
    with pytest.raises(WeightsMismatchError, match="norm is 'a norm with weight' in the weights"):
        tiny("vit", norm="layernorm-nobias").load_state_dict(gains_alone)
