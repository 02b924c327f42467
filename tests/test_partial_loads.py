"""Loads that clients make: of an adapter, of a parent's own keys, of a quantised model."""

import pytest
import torch
from helpers import FAMILIES, images, randomize, tiny
from safetensors.torch import save_file
from torch import nn

from normzoo import WeightsMismatchError

each_family = pytest.mark.parametrize("family", FAMILIES)


class LowRank(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        self.down = nn.Linear(base_layer.in_features, 2, bias=False)
        self.up = nn.Linear(2, base_layer.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.up(self.down(x))


def adapted(family, targets=("fc1",), **options):
    """The same backbone at each call, with new adapters."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = randomize(tiny(family, **options)).eval()
    for name, layer in list(model.named_modules()):
        if name.endswith(targets):
            model.set_submodule(name, LowRank(layer))
    return model


def part(model, *words):
    return {key: value for key, value in model.state_dict().items() if any(word in key for word in words)}


@each_family
@pytest.mark.parametrize("words", [(".down.", ".up."), (".down.", ".up.", ".bias")])
def test_an_adapter_reloads(family, words):
    trained, fresh = (adapted(family, placement="post") for _ in range(2))
    for tensor in part(trained, *words).values():
        tensor.add_(0.1)
    assert not fresh.load_state_dict(part(trained, *words), strict=False).unexpected_keys
    assert torch.equal(fresh(images()), trained(images()))


def test_an_adapter_on_talking_heads_mixes_the_heads():
    model = adapted("cait", ("proj_l", "proj_w"))
    expected = model(images())
    for name, adapter in list(model.named_modules()):
        if isinstance(adapter, LowRank):
            adapter.base_layer.weight.data += adapter.up.weight @ adapter.down.weight
            model.set_submodule(name, adapter.base_layer)
    torch.testing.assert_close(model(images()), expected)


@each_family
def test_an_adapter_excuses_no_other_design(family):
    source, model = adapted(family, placement="ln-scaling"), adapted(family, placement="pre")
    unstamped = {key: value for key, value in model.state_dict().items() if key != "_extra_state"}
    for target, weights, reason in (
        (model, source.state_dict(), "placement is"),
        (model, part(source, ".down.", ".up.", "_extra_state"), "placement is"),
        (source, unstamped, "placement is"),
        (tiny(family), part(model, ".down.", ".up."), "no place for"),
    ):
        with pytest.raises(WeightsMismatchError, match=reason):
            target.load_state_dict(weights, strict=False)


@each_family
def test_a_parent_loads_its_own_keys(family):
    parent = nn.ModuleDict({"backbone": tiny(family, norm="dyt", transfer=True), "probe": nn.Linear(2, 2)})
    own_keys = {"probe.weight": torch.ones(2, 2), "probe.bias": torch.ones(2)}
    assert set(parent.load_state_dict(own_keys, strict=False).missing_keys) == set(part(parent, "backbone."))
    assert parent.probe.weight.eq(1).all() and parent.backbone.transfer
    with pytest.raises(RuntimeError, match="Missing key"):
        parent.load_state_dict(own_keys)


def test_a_head_loads_alone_but_is_no_pretrained_model():
    head, model = part(randomize(tiny("vit")), "head."), tiny("vit", placement="post")
    model.load_state_dict(head, strict=False)
    assert torch.equal(model.head.weight, head["head.weight"])
    save_file(head, "head.safetensors")
    with pytest.raises(WeightsMismatchError, match="nothing of the model's backbone"):
        tiny("vit", pretrained=True, pretrained_cfg_overlay={"file": "head.safetensors"})


@pytest.mark.parametrize("pick", [lambda key: f"module.{key}", lambda key: key if key.endswith(".bias") else "head.x"])
def test_misnamed_or_partial_backbones_are_still_refused(pick):
    weights = {pick(key): value for key, value in tiny("vit").state_dict().items()}
    with pytest.raises(WeightsMismatchError, match="they lack"):
        tiny("vit").load_state_dict(weights, strict=False)


@each_family
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_dynamically_quantised_model_loads_its_own_state(family):
    def quantised(**options):
        return torch.ao.quantization.quantize_dynamic(randomize(tiny(family, **options)).eval(), {nn.Linear})

    source, model = quantised(), quantised()
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(images()), source(images()))
    for other, reason in (({"act_layer": "relu"}, "act_layer is"), ({"mlp_ratio": 2.0}, "shapes differ")):
        with pytest.raises(WeightsMismatchError, match=reason):
            quantised(**other).load_state_dict(source.state_dict())


def test_a_whole_checkpoint_is_no_state_dict():
    with pytest.raises(WeightsMismatchError, match="'model' is no tensor"):
        tiny("vit").load_state_dict({"model": tiny("vit").state_dict()}, strict=False)


def test_a_stamp_that_is_set_alone_is_compared():
    """transformers sets each entry by itself."""
    tiny("vit").set_extra_state(tiny("vit").get_extra_state())
    with pytest.raises(WeightsMismatchError, match="placement is 'ln-scaling'"):
        tiny("vit").set_extra_state(tiny("vit", placement="ln-scaling").get_extra_state())


def test_timms_way_to_fill_a_meta_model_keeps_the_loaded_head():
    source, model = randomize(tiny("vit")), tiny("vit", device="meta")
    model.load_state_dict(source.state_dict(), assign=True)
    model.init_non_persistent_buffers()
    assert torch.equal(model(images()), source(images()))
