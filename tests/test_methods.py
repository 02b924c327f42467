"""Attention options, SwiGLU, Dual PatchNorm, mimetic initialisation and σReparam, against their equations."""

import copy
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import FAMILIES, images, randomize, tiny
from test_placements import attention, ln
from timm.layers import Attention, GluMlp
from torch.testing import assert_close

import normzoo
from normzoo.models.layers.spectral import SpectralLinear


def double(family, **options):
    return randomize(tiny(family, **options).double(), std=0.3)


def tokens(count=5):
    return torch.randn(2, count, 16, dtype=torch.float64)


def heads(attn, x):
    return [part.unflatten(-1, (2, 8)).transpose(1, 2) for part in attn.qkv(x).chunk(3, -1)]


def attended(q, k, v, change=lambda logits: logits):
    return (change(q @ k.mT / math.sqrt(8)).softmax(-1) @ v).transpose(1, 2)


def test_gated_attention_is_timms():
    ours, theirs, x = (
        double("vit", attn_gate=True).blocks[0].attn,
        Attention(16, 2, qkv_bias=True, gated=True),
        tokens(),
    )
    theirs.double().load_state_dict({key.replace("output_", ""): value for key, value in ours.state_dict().items()})
    assert_close(ours(x), theirs(x))


def test_a_gate_for_each_head():
    attn, x = double("vit", attn_gate="head").blocks[0].attn, tokens()
    assert_close(attn(x), attn.proj((attended(*heads(attn, x)) * attn.output_gate(x).sigmoid()[..., None]).flatten(2)))


def test_the_soft_cap_bounds_the_logits():
    model, x = double("vit", attn_soft_cap=0.5), tokens()
    attn = model.blocks[0].attn
    assert_close(attn(x), attn.proj(attended(*heads(attn, x), lambda z: 0.5 * torch.tanh(z / 0.5)).flatten(2)))
    assert 0.49 < normzoo.Monitor(model).measure(images().double())["monitor/attn_max_logit"] <= 0.5


def test_the_value_residual_averages_with_the_first_block():
    model, batch, first = double("vit", depth=3, value_residual=True), images().double(), None
    x = model.embed(batch)[0]
    for block in model.blocks:
        q, k, v = heads(block.attn, ln(block.attn_res.before, x))
        first = v if first is None else first
        x = x + block.attn.proj(attended(q, k, (v + first) / 2).flatten(2))
        x = x + block.mlp(ln(block.mlp_res.before, x))
    assert_close(model.forward_features(batch), ln(model.norm, x))


def test_rope_turns_the_patches_by_row_and_column_at_any_size():
    model = double("vit", depth=1, rope=True, registers=2, dynamic_img_size=True)
    (block,), batch = model.blocks, torch.randn(2, 3, 8, 12, dtype=torch.float64)
    centres = [(0, 0)] * 3 + [(row, column) for row in (-1 / 2, 1 / 2) for column in (-2 / 3, 0, 2 / 3)]
    angles = [[2 * math.pi * at * 100 ** (-j / 2) for at in centre for j in range(2)] for centre in centres]

    def turned(x):
        pairs = torch.complex(x[..., :4], x[..., 4:]) * (1j * torch.tensor(angles, dtype=torch.float64)).exp()
        return torch.cat([pairs.real, pairs.imag], -1)

    x = model.embed(batch)[0]
    q, k, v = heads(block.attn, ln(block.attn_res.before, x))
    x = x + block.attn.proj(attended(turned(q), turned(k), v).flatten(2))
    assert_close(model.forward_features(batch), ln(model.norm, x + block.mlp(ln(block.mlp_res.before, x))))
    with pytest.raises(TypeError, match="needs `rotation`"):
        block(x)


def test_registers_are_timms_and_no_head_reads_them():
    with_option, with_argument = double("vit", registers=2), tiny("vit", reg_tokens=2).double()
    with_argument.load_state_dict(with_option.state_dict())
    assert_close(with_option(images().double()), with_argument(images().double()))

    cait = double("cait", registers=3, global_pool="avg")
    features = cait.forward_features(images().double())
    assert features.shape[1] == 1 + 3 + 4
    assert_close(cait.forward_head(features, pre_logits=True), features[:, 4:].mean(1))
    assert tiny("dit", registers=3, conditioning="in-context").forward_features(images()).shape[1] == 4


def test_swiglu_is_timms_with_dinov2s_width():
    ours, x = double("vit", swiglu=True).blocks[0].mlp, tokens()
    theirs = GluMlp(16, 2 * 48, act_layer=torch.nn.SiLU, gate_last=False).double()  # ⅔ of 64, up to a multiple of 8
    theirs.load_state_dict(ours.state_dict())
    assert_close(ours(x), theirs(x))


def test_dual_patchnorm():
    batch = images().double()
    patches = batch.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 4, 5, 1).flatten(3)

    def projected(before, conv):
        return F.linear(ln(before.norm, patches), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)

    embed = double("vit", patch_norm=True).patch_embed
    assert_close(embed(batch), ln(embed.norm, projected(embed.before, embed.proj)).flatten(1, 2))
    stem = double("convnext", patch_norm=True, stem_type="patch", patch_size=4).stem
    assert_close(stem(batch).permute(0, 2, 3, 1), ln(stem.norm, projected(stem.before, stem.conv)))


def test_mimetic_attention_starts_near_the_identity():
    model, eye = tiny("vit", init="mimetic", embed_dim=128, num_heads=1, depth=1), torch.eye(128)
    attn = model.blocks[0].attn
    q, k, v = attn.qkv.weight.detach().chunk(3)
    for product, noise, identity in ((q.T @ k, 0.7, 0.7), (v.T @ attn.proj.weight.detach().T, 0.4, -0.4)):
        assert product.diagonal().mean() == pytest.approx(identity, abs=0.02)
        assert (product - identity * eye).std() == pytest.approx(noise / math.sqrt(128), rel=0.03)
    assert_close(model.pos_embed[:, 1:], tiny("dit", embed_dim=128).pos_embed)

    q, k, _ = tiny("vit", init="mimetic", embed_dim=128, depth=1).blocks[0].attn.qkv.weight.detach().chunk(3)
    first, second = q[:64].T @ k[:64], q[64:].T @ k[64:]
    assert min(first.trace(), second.trace()) > 40 and (first - second).abs().max() > 0.1


def test_zero_centred_rmsnorm_is_the_one_norm_that_is_decayed():
    model = tiny("vit", norm="rmsnorm-zero-centered", qk_norm="rmsnorm")
    groups = normzoo.param_groups(model, 1e-3, 0.1)
    for these in (groups, timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1).param_groups):
        decays = {parameter: group["weight_decay"] for group in these for parameter in group["params"]}
        assert (decays[model.norm.offset], decays[model.blocks[0].attn.q_norm.weight]) == (0.1, 0)


def test_sigma_reparam_divides_by_the_spectral_norm():
    layer, x = randomize(SpectralLinear(16, 8).double()), tokens()
    for _ in range(300):
        output = layer(x)
    exact = F.linear(x, layer.gain * layer.weight / torch.linalg.matrix_norm(layer.weight, 2), layer.bias)
    assert_close(output, exact)
    assert_close(*(torch.autograd.grad(y.sin().sum(), layer.parameters()) for y in (output, exact)), rtol=0, atol=1e-6)


def test_sigma_reparam_takes_one_power_step_and_keeps_it_in_training_alone():
    layer, x = randomize(SpectralLinear(16, 8).double()).eval(), tokens()
    before, weight = layer.u.clone(), layer.weight.detach()
    v = F.normalize(weight @ before, dim=0)
    expected = F.linear(x, layer.gain * weight / (v @ weight).norm(), layer.bias)
    assert_close((layer(x), layer.u), (expected, before))
    assert_close((layer.train()(x), layer.u), (expected, F.normalize(v @ weight, dim=0)))


@pytest.mark.parametrize("family", FAMILIES)
def test_sigma_reparam_starts_as_the_plain_model(family):
    outputs = []
    for is_on in (False, True):
        torch.manual_seed(0)
        own = {"zero_init": False} if family == "dit" else {"gate": "none"}
        outputs.append(tiny(family, sigma_reparam=is_on, init="xavier", **own).eval()(images()))
    assert_close(*outputs, rtol=1e-4, atol=1e-4)


def test_sigma_reparam_refuses_a_transfer_that_would_rescale_the_weights():
    plain, spectral = tiny("vit", transfer=True), tiny("vit", sigma_reparam=True, transfer=True)
    for source, target in ((plain, spectral), (spectral, plain)):
        with pytest.raises(normzoo.WeightsMismatchError, match="sigma_reparam"):
            copy.deepcopy(target).load_state_dict(source.state_dict())


def test_hybrid_takes_another_norm_for_queries_and_keys():
    attn, x = double("vit", placement="hybrid", qk_norm="layernorm-noaffine").blocks[0].attn, tokens()
    expected = attention(
        attn,
        x,
        qk=lambda q, k: (F.layer_norm(q, (8,), eps=1e-6) / 8**0.5, F.layer_norm(k, (8,), eps=1e-6)),
        v_norm=True,
    )
    assert_close(attn(x), expected)
