import math

import pytest
import timm
import torch
from helpers import FAMILIES, tiny
from torch.testing import assert_close

import normzoo
from normzoo.models.layers.residual import Block

L = 6


def gate_values(name, **arguments):
    return {
        round(math.log10(row.mean), 3) if row.mean else 0 for row in normzoo.describe(narrow(name, **arguments)).gates
    }


def narrow(name, **arguments):
    sizes = {"dims": (8, 8, 8, 8)} if "convnext" in name else {"embed_dim": 8, "num_heads": 1}
    return timm.create_model(name, **sizes, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "exponent"),
    [
        ("vit_tiny_patch16_224_nz", {"gate": "layerscale", "depth": 18}, -1),
        ("vit_tiny_patch16_224_nz", {"gate": "layerscale", "depth": 19}, -5),
        ("vit_tiny_patch16_224_nz", {"gate": "layerscale", "depth": 25}, -6),
        ("vit_tiny_patch16_224_nz", {"init_values": 1e-4}, -4),
        ("cait_s24_224_nz", {}, -5),
        ("cait_s24_224_nz", {"depth": 18}, -1),  # class attention does not count
        ("cait_s24_224_nz", {"gate": "rezero"}, 0),
        ("cait_s24_224_nz", {"gate_init": 0}, 0),
        ("cait_xxs36_224_nz", {}, -5),  # the twin's, against the rule
        ("cait_xxs36_224_nz", {"gate_init": "auto"}, -6),
        ("convnext_atto_nz", {"gate": "LayerScale"}, -6),
        ("convnext_atto_nz", {"depths": (1, 1, 1, 1)}, -1),
    ],
)
def test_gate_defaults(name, arguments, exponent):
    assert gate_values(name, **arguments) == {exponent}


def test_rezero_has_a_scalar_for_each_block_and_skipinit_for_each_branch():
    assert [row.size for row in normzoo.describe(tiny("vit", gate="rezero")).gates] == [1] * 2
    assert [row.size for row in normzoo.describe(tiny("vit", gate="skipinit")).gates] == [1] * 4


def spreads(**options):
    """Each weight's standard deviation, over Xavier's."""
    block = tiny("vit", embed_dim=128, depth=L, **options).blocks[0]
    q, _, v = block.attn.qkv.weight.chunk(3)
    weights = [(q, 4), (v, 4), (block.attn.proj.weight, 2), (block.mlp.fc1.weight, 5), (block.mlp.fc2.weight, 5)]
    return [weight.std().item() / math.sqrt(2 / (fans * 128)) for weight, fans in weights]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"init": "xavier"}, [1] * 5),
        ({"init": "xavier", "placement": "deepnorm"}, [1] + [(8 * L) ** -0.25] * 4),
        ({"init": "xavier", "placement": "subln"}, [1] + [math.log(2 * L) ** 0.5] * 4),
        ({"init": "t-fixup"}, [1, 0.67 * L**-0.25 * 2**0.5] + [0.67 * L**-0.25] * 3),
        ({"init": "fixup"}, [(2 * L) ** (-1 / 6), (2 * L) ** (-1 / 6), 0, (2 * L) ** -0.5, 0]),
    ],
)
def test_depth_scaled_weights(options, expected):
    assert spreads(**options) == pytest.approx(expected, rel=0.03)


def test_fixup_on_three_layer_branches_and_the_classifier():
    torch.manual_seed(0)
    plain = tiny("convnext", init="xavier").stages[0].blocks[0].conv
    torch.manual_seed(0)
    model = tiny("convnext", init="fixup")
    branch = model.stages[0].blocks[0].conv
    assert_close(branch.dw.weight, plain.dw.weight * 2**-0.25)
    assert_close(branch.fc1.weight, plain.fc1.weight * 2**-0.25)
    assert not branch.fc2.weight.any() and not model.get_classifier().weight.any()


@pytest.mark.parametrize(
    ("family", "placement"),
    [
        (family, name)
        for family in FAMILIES
        for name in normzoo.list_placements()
        if family != "convnext" or not name.startswith(("parallel", "hybrid"))
    ],
)
def test_zero_gates_start_as_the_identity_unless_a_norm_follows_the_sum(family, placement):
    model = tiny(family, placement=placement, **({} if family == "dit" else {"gate": "rezero"}))
    block = next(module for module in model.modules() if isinstance(module, Block))
    x = torch.randn(2, 4, 4, 16) if family == "convnext" else torch.randn(2, 4, 16)
    output = block(x, condition=torch.randn(2, 16))
    norms_first_sum = placement in ("post", "deepnorm", "mix", "hybrid") or (
        placement == "keel" and family != "convnext"
    )
    assert torch.equal(output, x) != norms_first_sum


def test_arms_with_one_seed_start_from_the_same_matrices():
    weights = []
    for options in ({}, {"norm": "dyt", "placement": "sandwich", "gate": "layerscale"}):
        torch.manual_seed(3)
        weights.append({name: p for name, p in tiny("vit", **options).named_parameters() if p.ndim > 1})
    assert_close(*weights, rtol=0, atol=0)
