"""With default options a model is its timm twin."""

import re

import pytest
import timm
import torch
from helpers import randomize
from safetensors.torch import save_file
from timm.models import group_parameters
from torch.testing import assert_close

import normzoo

TWINNED = [name.removesuffix("_nz") for name in normzoo.list_models() if timm.is_model(name.removesuffix("_nz"))]
SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3}
NARROW = {"dims": (8, 16, 24, 32), "depths": (1, 2, 1, 1)}
SMALL_TWINS = [("vit_tiny_patch16_224", SMALL), ("cait_xxs24_224", SMALL), ("convnext_atto", NARROW)]
SMALL_TWINS += [("convnext_atto", NARROW | {"output_stride": 8}), ("vit_small_patch14_reg4_dinov2", SMALL)]


def pair(name, **arguments):
    twin, ours = timm.create_model(name, **arguments), timm.create_model(f"{name}_nz", **arguments)
    with torch.no_grad():
        for key, parameter in twin.named_parameters():
            if "gamma" in key:
                parameter.uniform_(0.1, 0.5)
            elif parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    ours.load_state_dict(twin.state_dict())
    return twin, ours


@pytest.mark.parametrize(
    ("name", "size", "arguments"),
    [
        ("vit_tiny_patch16_224", 224, {}),
        ("cait_xxs24_224", 224, {}),
        ("convnext_atto", 64, {}),
        ("convnextv2_atto", 64, {}),
        ("convnext_tiny", 32, NARROW | {"patch_size": 2, "global_pool": "max"}),
        ("convnext_tiny", 64, NARROW | {"output_stride": 16}),
        ("convnextv2_atto", 40, NARROW | {"output_stride": 8}),
        ("convnext_tiny", 32, NARROW | {"output_stride": 8, "patch_size": 8}),
        ("vit_small_patch16_224", 32, SMALL | {"global_pool": "avg", "class_token": False}),
        ("vit_tiny_patch16_224", 32, SMALL | {"init_values": 0.1, "qk_norm": True}),
        ("vit_tiny_patch16_224", 48, SMALL | {"dynamic_img_size": True}),
        ("vit_small_patch14_dinov2", 32, SMALL | {"num_classes": 5}),
        ("vit_small_patch14_reg4_dinov2", 48, SMALL | {"dynamic_img_size": True, "global_pool": "avg"}),
        ("vit_tiny_patch16_224", 48, SMALL | {"dynamic_img_size": True, "reg_tokens": 2}),
        ("deit3_small_patch16_224", 32, SMALL),
        ("cait_s24_224", 32, SMALL | {"global_pool": "avg", "depth_token_only": 0}),
    ],
)
def test_outputs_and_gradients(name, size, arguments):
    twin, ours = pair(name, **arguments)
    x, y = torch.randn(2, 3, size, size), torch.tensor([1, 2])
    outputs = [model(x) for model in (ours, twin)]
    assert_close(*outputs, atol=1e-5, rtol=1e-5)
    for output in outputs:
        torch.nn.functional.cross_entropy(output, y).backward()
    expected = ours.rename_twin_keys({key: parameter.grad for key, parameter in twin.named_parameters()})
    assert_close({key: parameter.grad for key, parameter in ours.named_parameters()}, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", TWINNED)
def test_shapes_and_pretrained_tags(name, monkeypatch):
    monkeypatch.setattr("timm.layers.weight_init._trunc_normal_", lambda tensor, *rest: tensor)  # slow on meta
    with torch.device("meta"):
        twin, ours = timm.create_model(name), timm.create_model(f"{name}_nz")
    expected = ours.rename_twin_keys(dict(twin.named_parameters()))
    assert {key: p.shape for key, p in ours.named_parameters()} == {key: p.shape for key, p in expected.items()}
    assert getattr(ours, "num_heads", None) == (None if "convnext" in name else twin.blocks[0].attn.num_heads)
    assert getattr(ours, "no_embed_class", False) == getattr(twin, "no_embed_class", False)
    for key in ("hf_hub_id", "input_size", "mean", "std", "crop_pct", "num_classes"):
        assert ours.pretrained_cfg[key] == twin.pretrained_cfg[key]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("vit_tiny_patch16_224", "cait_xxs24_224", "convnext_atto", "convnextv2_atto")),
        *((name, {"embed_dim": 48}) for name in ("vit_small_patch14_reg4_dinov2", "deit3_small_patch16_224")),
    ],
)
def test_spread_of_each_initial_tensor(name, arguments):
    ours = timm.create_model(f"{name}_nz", **arguments)
    for key, theirs in ours.rename_twin_keys(timm.create_model(name, **arguments).state_dict()).items():
        mine = ours.get_parameter(key)
        if theirs.min() == theirs.max():
            assert_close(mine, theirs, rtol=1e-6, atol=0, msg=key)
        else:
            # Not std(): timm's sampler gives one value in 2^24 that is 100 deviations out.
            assert abs((mine.abs().mean() / theirs.abs().mean()).log()) < 5 / theirs.numel() ** 0.5, key


@pytest.mark.parametrize(("name", "arguments"), SMALL_TWINS)
def test_features_as_the_twin_gives_them(name, arguments):
    twin, ours = pair(name, **arguments)
    x = torch.randn(2, 3, 32, 32)
    calls = [
        lambda m: m.forward_features(x),
        lambda m: m.forward_head(m.forward_features(x), pre_logits=True),
        lambda m: m.forward_intermediates(x, [0, -1], norm=True),
        lambda m: m.forward_intermediates(x, [0], stop_early=True, intermediates_only=True),
        lambda m: (m.num_features, m.head_hidden_size),
        lambda m: (m.prune_intermediate_layers([0, 1], prune_norm=True), m(x)),
    ]
    if "vit" in name:
        calls.insert(0, lambda m: m.get_intermediate_layers(x, 2, reshape=True, return_prefix_tokens=True, norm=True))
        calls.insert(0, lambda m: m.forward_intermediates(x, 2, return_prefix_tokens=True, output_fmt="NLC"))
        calls.insert(0, lambda m: m.forward_intermediates(x, 2, return_prefix_tokens=True, output_dict=True))
    assert ours.feature_info == twin.feature_info
    for coarse in (False, True):
        theirs, mine = (group_parameters(m, m.group_matcher(coarse), reverse=True) for m in (twin, ours))
        as_tensors = {key: torch.tensor([[group]]) for key, group in theirs.items()}
        assert mine == {key: group.item() for key, group in ours.rename_twin_keys(as_tensors).items()}
    for call in calls:
        assert_close(call(ours), call(twin), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "changes"),
    [
        *((*twin, changes) for twin in SMALL_TWINS for changes in ({"num_classes": 0}, {"in_chans": 1})),
        *((*twin, {"features_only": True}) for twin in SMALL_TWINS),
        ("vit_tiny_patch16_224", SMALL, {"img_size": 48, "patch_size": 4}),
        ("deit3_small_patch16_224", SMALL, {"img_size": 48}),
        ("vit_small_patch14_reg4_dinov2", SMALL, {"img_size": 48}),
        ("vit_tiny_patch16_224", SMALL, {"global_pool": "avg", "num_classes": 0}),
    ],
)
def test_pretrained_weights_are_adapted_as_timm_would(name, arguments, changes):
    save_file(randomize(timm.create_model(name, **arguments), 0.05).state_dict(), "twin.safetensors")
    loading = {"pretrained": True, "pretrained_cfg_overlay": {"file": "twin.safetensors"}}
    twin, ours = (timm.create_model(name + suffix, **loading, **arguments | changes) for suffix in ("", "_nz"))
    x = torch.randn(2, changes.get("in_chans", 3), *[changes.get("img_size", 32)] * 2)
    assert_close(ours(x), twin(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("output_stride", [2, 12])
def test_an_output_stride_that_no_stage_has_is_refused(output_stride):
    with pytest.raises(ValueError, match="is not the stem's stride"):
        timm.create_model("convnext_atto_nz", **NARROW, output_stride=output_stride)


def test_the_authors_names_for_deit3s_gates():
    twin, ours = pair("deit3_small_patch16_224", **SMALL)
    weights = randomize(twin).state_dict()
    ours.load_state_dict({re.sub(r"ls(\d)\.gamma", r"gamma_\1", key): value for key, value in weights.items()})
    x = torch.randn(2, 3, 32, 32)
    assert_close(ours(x), twin(x))


@pytest.mark.parametrize("name", ["convnext_tiny", "convnextv2_atto"])
def test_the_authors_names_for_convnext(name):
    spellings = {
        r"^stem": "downsample_layers.0",
        r"stages\.(\d)\.downsample": r"downsample_layers.\1",
        r"\.blocks": "",
        "conv_dw": "dwconv",
        r"mlp\.fc": "pwconv",
        r"mlp\.grn\.weight": "grn.gamma",
        r"mlp\.grn\.bias": "grn.beta",
        r"head\.norm": "norm",
        r"head\.fc": "head",
    }
    weights = {}
    for key, value in randomize(timm.create_model(name, **NARROW)).state_dict().items():
        for pattern, spelling in spellings.items():
            key = re.sub(pattern, spelling, key)
        weights[key] = value.view(1, 1, 1, -1) if "grn" in key else value.squeeze() if "pwconv" in key else value
    torch.save({"model": weights}, "authors.pth")
    loading = {"pretrained": True, "pretrained_cfg_overlay": {"file": "authors.pth"}, **NARROW}
    twin, ours = (timm.create_model(name + suffix, **loading) for suffix in ("", "_nz"))
    x = torch.randn(2, 3, 32, 32)
    assert_close(ours(x), twin(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2"])
def test_set_input_size(name):
    twin, ours = pair(name, **SMALL)
    for model in (twin, ours):
        model.set_input_size(img_size=(16, 24), patch_size=(4, 4))
    x = torch.randn(2, 3, 16, 24)
    assert_close(ours(x), twin(x))
