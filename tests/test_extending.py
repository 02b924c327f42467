"""Users' own norms and placements, `swap_norms` and `describe`."""

import copy
from pathlib import Path

import pytest
import timm
import torch
from helpers import FAMILIES, images, load_exported, randomize, tiny, train_arguments
from timm.models._hub import save_for_hf
from torch import nn
from torch.testing import assert_close

import normzoo

pytestmark = pytest.mark.usefixtures("own_registries")


class Mixer(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.mix = nn.Linear(dim, dim)
        nn.init.eye_(self.mix.weight)

    def forward(self, x):
        return self.mix(x).tanh()


@pytest.mark.parametrize("family", FAMILIES)
def test_own_norm_and_placement_work_and_are_saved(family):
    normzoo.register_norm("mixer")(Mixer)
    normzoo.register_placement("odd-post")(lambda site: normzoo.Slots(before=True, sum=site.index % 2 == 1))
    model = tiny(family, norm="mixer", placement="odd-post")
    rows = normzoo.describe(model).norms
    assert {row.kind for row in rows} == {"mixer"}
    assert any(row.site.endswith("sum") for row in rows)
    for row in rows:  # the family's initialisation leaves it alone
        assert torch.equal(model.get_submodule(row.site).mix.weight, torch.eye(row.dim))
    save_for_hf(randomize(model), "saved", safe_serialization=True)
    assert torch.equal(timm.create_model("local-dir:saved", pretrained=True)(images()), model(images()))


def test_imports_in_a_config(cli):
    Path("my_softsign.py").write_text(
        "import normzoo, torch\n"
        "@normzoo.register_norm('softsign')\n"
        "class Softsign(torch.nn.Module):\n"
        "    def __init__(self, dim): super().__init__()\n"
        "    def forward(self, x): return x / (1 + x.abs())\n"
    )
    assert "has been imported" in cli(*train_arguments("run", "--model.norm=softsign"), code=2)
    cli(*train_arguments("run", "--model.norm=softsign", "--imports=[my_softsign]"))
    assert type(load_exported("run").norm).__name__ == "Softsign"
    assert "softsign" in cli("list", "norms", "--imports=my_softsign")


def test_built_in_names_cannot_be_taken():
    with pytest.raises(ValueError, match="already registered"):
        normzoo.register_norm("LayerNorm")(Mixer)


@pytest.mark.parametrize(
    ("name", "norm", "arguments"),
    [
        ("efficientnet_b0", "batchnorm", {}),
        ("resnet10t", "batchnorm", {}),
        ("convnext_atto", "layernorm", {}),
        ("convnextv2_nano", "layernorm", {"dims": (8, 8, 8, 8)}),
        ("vit_tiny_patch16_224", "layernorm", {"img_size": 32, "depth": 1}),
    ],
)
def test_swapping_in_the_same_norm_keeps_the_function(name, norm, arguments):
    """So layouts are right, and fused activations are kept."""
    original = randomize(timm.create_model(name, **arguments), 0.05).double()
    swapped = copy.deepcopy(original)
    assert normzoo.swap_norms(swapped, norm) is swapped
    assert not any(isinstance(module, nn.LayerNorm | nn.BatchNorm2d) for module in swapped.modules())
    x = torch.randn(4, 3, 32, 32, dtype=torch.float64)
    assert_close(swapped(x), original(x))


def test_swapped_efficientnet_trains_and_its_weights_do_not_pass_for_timms():
    model = normzoo.swap_norms(normzoo.swap_norms(timm.create_model("efficientnet_b0"), "rmsnorm"), "dyt")
    assert [row.kind for row in normzoo.describe(model).norms] == ["dyt"] * 49
    model(torch.randn(2, 3, 32, 32)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())

    def vit():
        return timm.create_model("vit_tiny_patch16_224", depth=1)

    with pytest.raises(RuntimeError, match="norms_swapped_to_affine"):
        vit().load_state_dict(normzoo.swap_norms(vit(), "affine").state_dict())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_swapped_zoo_model_is_saved_as_what_it_became(family):
    model = normzoo.swap_norms(tiny(family, norm_eps=1e-3, embed_norm="rmsnorm"), "dyt")
    assert {row.kind for row in normzoo.describe(model).norms} == {"dyt"}
    save_for_hf(randomize(model), "saved", safe_serialization=True)
    assert torch.equal(timm.create_model("local-dir:saved", pretrained=True)(images()), model(images()))


def test_swap_raises_rather_than_doing_nothing_or_half():
    with pytest.raises(ValueError, match="Found no norm"):
        normzoo.swap_norms(nn.Sequential(nn.Linear(2, 2)), "dyt")
    model = nn.Sequential(nn.LayerNorm(32), timm.layers.EvoNorm2dS0(32))
    with pytest.raises(ValueError, match="EvoNorm2dS0"):
        normzoo.swap_norms(model, "dyt")
    assert isinstance(model[0], nn.LayerNorm)


def test_describe():
    text = str(normzoo.describe(tiny("cait", norm="rmsnorm", norm_eps=1e-4, gate_init=0.25)))
    rows = [line.split() for line in text.splitlines()]
    assert ["blocks_token_only.1.mlp_res.before", "rmsnorm", "16", "channels", "0.0001"] in rows
    assert ["blocks.0.attn.gate", "layerscale", "16", "0.25"] in rows
    stock = normzoo.describe(timm.create_model("convnext_atto"))
    assert (len(stock.norms), len(stock.gates)) == (17, 12)


@torch.no_grad()
def test_describe_gives_a_gates_mean_magnitude():
    model = tiny("vit", gate="layerscale")
    model.blocks[0].attn.gate.weight.copy_(torch.tensor([0.25, -0.25] * 8))
    assert normzoo.describe(model).gates[0].mean == 0.25


@pytest.mark.parametrize(
    "arguments",
    [{"head_gain": "yes"}, {"sum": nn.LayerNorm}, {"skip": nn.Parameter(torch.ones(1))}, {"input_scale": "2"}],
)
def test_slots_refuse_what_they_would_not_apply(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        normzoo.Slots(**arguments)
