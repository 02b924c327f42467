"""Adapters are made, saved, reloaded and merged by peft itself."""

import copy

import peft
import pytest
import timm
import torch
from helpers import FAMILIES, TINY, images, randomize, tiny
from torch.testing import assert_close

from normzoo import WeightsMismatchError

CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["fc1", "fc2"]),
    "with the head": lambda: peft.LoraConfig(r=2, target_modules=["fc1"], modules_to_save=["head"]),
    "with biases": lambda: peft.LoraConfig(r=2, target_modules=["fc1"], bias="all"),
    "every linear layer": lambda: peft.LoraConfig(r=2, target_modules="all-linear"),
    "first convolution": lambda: peft.LoraConfig(r=2, target_modules=r"patch_embed\.proj|stem\.conv"),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["fc1"], use_dora=True),
    "ia3": lambda: peft.IA3Config(target_modules=["fc2"], feedforward_modules=["fc2"]),
}


@torch.no_grad()
def tuned(base, config):
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("config", CONFIGS)
def test_an_adapter_reloads_and_merges(family, config):
    base, x = randomize(tiny(family, placement="sandwich", norm="rmsnorm")).eval(), images()
    model = tuned(base, CONFIGS[config]())
    expected = model(x)
    assert not torch.allclose(expected, base(x))
    model.save_pretrained("adapter")
    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), "adapter").eval()
    assert_close(reloaded(x), expected)
    merged = reloaded.merge_and_unload()
    assert_close(merged(x), expected, atol=1e-4, rtol=1e-4)
    base.load_state_dict(merged.state_dict())


def test_the_cosine_classifier_gets_no_adapter_that_would_merge_wrongly():
    model = tuned(randomize(tiny("vit", fixnorm=True)), CONFIGS["every linear layer"]())
    assert_close(model(images()), model.merge_and_unload()(images()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "targets"), [("vit", ["qkv", "fc1"]), ("cait", ["proj_l", "proj_w", "q"])])
def test_an_adapter_trained_on_the_twin_does_the_same_here(family, targets):
    name, sizes = TINY[family]
    twin, ours = randomize(timm.create_model(name.removesuffix("_nz"), **sizes)), timm.create_model(name, **sizes)
    ours.load_state_dict(twin.state_dict())
    twin = tuned(twin, peft.LoraConfig(r=2, target_modules=targets))
    twin.save_pretrained("adapter")
    assert_close(peft.PeftModel.from_pretrained(ours, "adapter").eval()(images()), twin(images()))


def test_the_last_blocks_adapter_learns_under_the_trainers_shortcut():
    model = tuned(randomize(tiny("vit")), peft.LoraConfig(r=2, target_modules=["qkv"])).train()
    with model.skipping_unread_tokens():
        model(images()).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in model.parameters() if p.requires_grad)


def test_a_whole_adapted_model_of_another_design_is_refused():
    source, model = (tuned(tiny("vit", placement=name), CONFIGS["lora"]()) for name in ("ln-scaling", "pre"))
    with pytest.raises(WeightsMismatchError, match="placement is"):
        model.load_state_dict(source.state_dict(), strict=False)
