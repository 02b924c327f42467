"""`base_width` and `base_depth` in the zoo, against the base itself, the mup package and the formulas."""

import math

import mup
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import FAMILIES, images, randomize, tiny
from timm.optim import muon
from torch import nn
from torch.testing import assert_close

import normzoo
from normzoo.models.structure import structure_of


def sized(family, width, **options):
    sizes = {"dims": (width, 2 * width)} if family == "convnext" else {"embed_dim": width, "num_heads": width // 8}
    return tiny(family, **sizes | options)


def rms(tensor):
    return tensor.square().mean().sqrt().item()


def by_name(model, groups, key):
    values = {parameter: group[key] for group in groups for parameter in group["params"]}
    return {name: values[parameter] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", FAMILIES)
def test_at_its_base_size_it_is_the_plain_model(family):
    torch.manual_seed(0)
    plain = sized(family, 16, norm="scalenorm")
    torch.manual_seed(0)
    based = sized(family, 16, norm="scalenorm", base_width=16, base_depth=2)
    assert_close(based.state_dict(), plain.state_dict(), rtol=0, atol=0)
    based.load_state_dict(randomize(plain).state_dict())
    assert based.eval()(images()).equal(plain.eval()(images()))
    assert {group["lr"] for group in normzoo.param_groups(based, 0.1, optimizer="lamb")} == {0.1}


INITS = {
    "reads-the-shape": lambda weight, info: nn.init.kaiming_normal_(weight),
    "reads-the-fans": lambda weight, info: weight.normal_(std=(info.fan_in + 3 * info.fan_out) ** -0.5),
    "reads-neither": lambda weight, info: weight.normal_(std=0.1 * info.index),
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"init": init}) for family in FAMILIES for init in ("default", "t-fixup", "reads-the-shape")),
        *(("vit", {"init": init}) for init in ("xavier", "fixup", "reads-the-fans", "reads-neither")),
        ("vit", {"placement": "deepnorm", "init_std": 0.05}),
        ("vit", {"stem_type": "conv"}),
    ],
    ids=str,
)
@pytest.mark.parametrize(("width", "base_width"), [(64, 256), (128, 64)])
def test_weights_have_the_bases_spread_over_the_root_of_their_inputs_growth(
    family, options, width, base_width, own_registries
):
    for name, function in INITS.items():
        normzoo.register_init(name)(function)
    options = options | ({"zero_init": False, "conditioning": "adaln"} if family == "dit" else {})
    model, base = sized(family, width, base_width=base_width, **options), sized(family, base_width, **options)
    roles = structure_of(model).roles
    for (name, own), theirs in zip(model.named_parameters(), base.parameters(), strict=True):
        growth = own.shape[1] / theirs.shape[1] if roles[name] == "hidden" else 1
        noise = 4 / math.sqrt(2 * min(own.numel(), theirs.numel()))
        assert rms(own) == pytest.approx(rms(theirs) / math.sqrt(growth), rel=0.02 + 1.5 * noise), name


@pytest.mark.parametrize(("optimizer", "theirs"), [("adamw", mup.MuAdamW), ("sgd", mup.MuSGD)])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("vit", {"placement": "normformer", "norm": "dyt", "qk_norm": "cosine", "gate": "rezero", "stem_type": "conv"}),
        ("cait", {"num_heads": 2, "qk_norm": "layernorm"}),
        ("convnext", {"grn": True, "init": "fixup"}),
        ("dit", {"conditioning": "cross-attention"}),
    ],
    ids=str,
)
def test_learning_rates_and_decays_are_the_mup_packages(family, options, optimizer, theirs):
    heads = {"base_heads": options["num_heads"]} if "num_heads" in options else {}
    model = sized(family, 16, base_width=64, **options, **heads)
    ours = normzoo.param_groups(model, 0.01, 0.1, optimizer=optimizer)
    shapes = mup.make_base_shapes(sized(family, 64, **options), sized(family, 128, **options))
    mup.set_base_shapes(model, shapes, rescale_params=False, do_assert=False)
    groups = theirs(model.parameters(), lr=0.01, weight_decay=0.1).param_groups
    assert by_name(model, ours, "lr") == pytest.approx(by_name(model, groups, "lr"))
    decays = {name: decay for name, decay in by_name(model, ours, "weight_decay").items() if decay}
    assert len(set(by_name(model, ours, "lr").values())) > 1 and any(
        ".qkv." in name or ".fc1." in name for name in decays
    )
    assert decays == pytest.approx({name: by_name(model, groups, "weight_decay")[name] for name in decays})


def test_muons_updates_have_the_bases_spectral_norm():
    def spectral_norms(model):
        before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        optimizer = timm.optim.Muon(normzoo.param_groups(model, 0.01, optimizer="muon"))
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        matrices = {name: model.get_parameter(name) - before[name] for name in structure_of(model).hidden_matrices}
        return {
            name: torch.linalg.matrix_norm(update, 2).item() * math.sqrt(update.shape[1] / update.shape[0])
            for name, update in matrices.items()
        }

    assert spectral_norms(sized("dit", 32, base_width=128)) == pytest.approx(
        spectral_norms(sized("dit", 128)), rel=0.25
    )


def test_adams_epsilon_follows_the_gradient_and_its_l2_penalty_sgds_rule():
    model = sized("vit", 16, base_width=64, base_depth=4)
    groups = normzoo.param_groups(model, 0.01, 0.1, optimizer="adam", eps=1e-8)
    names = ("blocks.0.mlp.fc1.weight", "patch_embed.proj.weight", "head.bias")
    assert [by_name(model, groups, "lr")[name] for name in names] == pytest.approx([0.04, 0.01, 0.01])
    assert [by_name(model, groups, "eps")[name] for name in names] == pytest.approx([8e-8, 4e-8, 1e-8])
    assert [by_name(model, groups, "weight_decay")[name] for name in names] == pytest.approx([0.2, 0.4, 0])
    assert not any("eps" in group for group in normzoo.param_groups(model, 0.01))


def test_muons_epsilon_is_that_of_timms_own_rule_for_the_width():
    model, base = sized("vit", 16, base_width=64), sized("vit", 64)
    eps = by_name(model, normzoo.param_groups(model, 0.01, optimizer="muon", eps=1e-7), "eps")
    for name in ("blocks.0.mlp.fc1.weight", "blocks.1.attn.proj.weight"):
        ours, theirs = (muon.scale_eps_for_ns(1, each.get_parameter(name).shape) for each in (model, base))
        assert eps[name] / 1e-7 == pytest.approx(ours / theirs)
    assert eps["patch_embed.proj.weight"] / 1e-7 == pytest.approx(4)  # Adam's, in the fallback


def test_groups_reach_a_wrapped_model_and_leave_frozen_parameters_out():
    model = sized("vit", 16, base_width=64)
    model.reset_classifier(7)
    model.set_input_size(16)
    model.cls_token.requires_grad_(False)
    wrapper = nn.Sequential(normzoo.swap_norms(model, "scalenorm"), nn.Linear(7, 2))
    groups = normzoo.param_groups(wrapper, 0.01, 0.1)
    settings = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    assert len(settings) == len(list(wrapper.parameters())) - 1
    assert settings[model.blocks[0].mlp.fc1.weight] == (0.04, 0.025) and settings[model.pos_embed] == (0.01, 0)
    assert settings[wrapper[1].weight] == (0.01, 0.1) and model.norm.g.item() == 8


@pytest.mark.parametrize(
    ("arguments", "scale"),
    [
        ({"embed_dim": 128, "num_heads": 2}, 64**-0.5),
        ({"embed_dim": 96}, 64**0.5 / 8),
        ({"embed_dim": 96, "num_heads": 2, "base_heads": 12}, 64**0.5 / 48),
    ],
)
def test_the_attention_scale_is_the_root_of_the_bases_head_size_over_its_own(arguments, scale):
    model = timm.create_model("vit_base_patch16_224_nz", depth=1, img_size=32, base_width=768, **arguments)
    assert model.blocks[0].attn.scale == pytest.approx(scale)


@pytest.mark.parametrize("family", ["vit", "cait", "convnext"])
def test_the_classifier_reads_its_input_over_the_ratio_of_the_widths(family):
    model, plain = randomize(sized(family, 16, base_width=64)).eval(), sized(family, 16, transfer=True).eval()
    plain.load_state_dict(model.state_dict())
    features = model.forward_head(model.forward_features(images()), pre_logits=True)
    assert_close(features, 4 * plain.forward_head(plain.forward_features(images()), pre_logits=True))
    assert_close(model(images()), model.get_classifier()(features))


def test_scalenorm_and_fixnorm_keep_the_bases_entries_and_gains():
    model = sized("vit", 16, base_width=64, norm="scalenorm", fixnorm=True)
    x = torch.randn(2, 3, 16)
    assert (model.norm.g.item(), model.head.g.item()) == (8, 8)
    assert_close(model.norm(x), F.rms_norm(x, (16,)))
    assert rms(model.fixnorm(x)) == pytest.approx(1 / 8)


class Bottleneck(nn.Module):
    def __init__(self, dim, base_dim=None):
        super().__init__()
        self.base_dim, self.down, self.up = base_dim, nn.Linear(dim, 3), nn.Linear(3, dim)
        self.gain, self.square = nn.Parameter(torch.ones(1, 1, dim)), nn.Parameter(torch.eye(dim))


class Ambiguous(nn.Module):
    def __init__(self, dim, init):
        super().__init__()
        self.table = nn.Parameter(torch.ones(3, dim))


def test_a_users_parameters_are_scaled_by_their_shapes_or_refused(own_registries):
    normzoo.register_norm("bottleneck")(Bottleneck)
    normzoo.register_gate("ambiguous")(Ambiguous)
    model = sized("vit", 16, base_width=64, norm="bottleneck")
    lrs = by_name(model, normzoo.param_groups(model, 1.0), "lr")
    assert [lrs[f"norm.{name}"] for name in ("down.weight", "up.weight", "gain", "square")] == [4, 1, 1, 4]
    assert model.norm.base_dim == 64
    with pytest.raises(ValueError, match=r"gate.table, of shape \(3, 16\).*nn.Linear"):
        normzoo.param_groups(sized("vit", 16, base_width=64, gate="ambiguous"), 1.0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("option", [{"base_width": 64}, {"base_depth": 6}], ids=str)
def test_weights_do_not_cross_between_bases(family, option):
    for source, target in (({}, option), (option, {})):
        with pytest.raises(normzoo.WeightsMismatchError, match=next(iter(option))):
            sized(family, 16, **target).load_state_dict(sized(family, 16, **source).state_dict())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_with_base_depth_an_update_moves_the_stream_alike_at_every_depth(optimizer):
    def change(depth, **base):
        torch.manual_seed(0)
        model = sized("vit", 32, depth=depth, final_norm="none", **base).double()
        for ends in (model.patch_embed, model.pos_embed, model.cls_token, model.head):
            ends.requires_grad_(False)
        x = images(8).double()
        before = model.forward_features(x).detach()
        F.cross_entropy(model(x), torch.arange(8) % 5).backward()
        groups = normzoo.param_groups(model, 1e-5, optimizer=optimizer)
        {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](groups).step()
        return rms(model.forward_features(x) - before)

    assert change(16, base_depth=2) == pytest.approx(change(2), rel=0.35)
    assert change(16) > 4 * change(2)


def test_base_depth_keeps_the_bases_gate():
    assert timm.create_model("cait_xxs36_224_nz", depth=2, base_depth=36, device="meta").design.gate_init == 1e-5
    assert tiny("vit", gate="layerscale", base_depth=24).design.gate_init == 1e-5


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        *(("vit", {"base_depth": 8, "placement": name}, "stream itself") for name in ("post", "deepnorm", "mix")),
        *(("vit", {"base_depth": 8, "placement": name}, "changes with depth") for name in ("subln", "ln-scaling")),
        *(("vit", {"base_depth": 8, "init": name}, "changes with depth") for name in ("fixup", "reads-neither")),
        ("vit", {"base_depth": 8, "stream_norm_every": 1}, "stream itself"),
        ("vit", {"base_heads": 4}, "without base_width"),
        ("vit", {"base_width": 36}, "Heads of size 8 do not divide"),
        ("vit", {"base_width": 64, "base_heads": 3}, "base_heads=3 does not divide"),
        ("vit", {"base_width": -1}, "whole number"),
        ("convnext", {"base_width": 64, "base_heads": 4}, "no attention"),
        ("vit", {"stem_type": "conv", "img_size": 12, "patch_size": 6}, "2, 4, 8"),
    ],
    ids=str,
)
def test_refusals(family, options, reason, own_registries):
    normzoo.register_init("reads-neither")(INITS["reads-neither"])
    with pytest.raises(ValueError, match=reason):
        tiny(family, **options)


@pytest.mark.parametrize("family", ["vit", "cait"])
def test_the_conv_stem_is_convolutions_and_pools_without_a_norm(family):
    model = tiny(family, stem_type="conv", norm="none")
    first, second = model.patch_embed.proj, *model.patch_embed.convs
    hidden = F.gelu(F.max_pool2d(F.conv2d(images(), first.weight, first.bias, padding=1), 2))
    expected = F.max_pool2d(F.conv2d(hidden, second.weight, second.bias, padding=1), 2)
    assert_close(model.patch_embed(images()), expected.flatten(2).mT)
    assert normzoo.describe(model).norms == [] and len(first.weight) == 8
    model.set_input_size(16)
    assert model.forward_intermediates(torch.randn(2, 3, 16, 16), 1, intermediates_only=True)[0].shape == (2, 16, 4, 4)
    with pytest.raises(normzoo.WeightsMismatchError, match="stem_type"):
        model.load_state_dict(tiny(family, norm="none").state_dict())
