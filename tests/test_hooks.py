"""A hook or an adapter meets in training what it meets in validation."""

import contextlib

import pytest
import torch
from helpers import FAMILIES, images, randomize, tiny
from torch import nn
from torch.testing import assert_close


@contextlib.contextmanager
def updating(model):
    """As the trainer runs an update."""
    model.train()
    with getattr(model, "skipping_unread_tokens", contextlib.nullcontext)():
        yield
    model.eval()


class Adapter(nn.Module):
    """Wraps a layer as a user would: without its attributes, and with a term that mixes positions."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        output = self.layer(x)
        return output + self.scale * output.roll(1, dims=-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_on_any_layer_acts_and_learns_in_training(family):
    model, x = randomize(tiny(family)).double().eval(), images().double()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            adapter = Adapter(layer).double()
            model.set_submodule(name, adapter)
            with updating(model):
                output = model(x)
            assert_close(output, model(x), msg=name)
            assert torch.autograd.grad(output.square().sum(), adapter.scale)[0] != 0, name
            model.set_submodule(name, layer)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_near_vits_last_block_sees_every_token_in_training(register):
    model, seen = randomize(tiny("vit", gate="rezero", gate_init=0.5, depth=1)).eval(), []
    inner = ["attn.qkv", "attn.logits", "attn.proj", "attn.drop_path", "attn_res", "mlp.fc1", "gate", "stream_norm"]
    for name in ["blocks", "blocks.0", *(f"blocks.0.{part}" for part in inner), "norm"]:
        seen.clear()
        with getattr(model.get_submodule(name), register)(lambda *arguments: seen.append(arguments[-1][0])):
            with updating(model):
                model(images())
            model(images())
        assert seen, name
        assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :], msg=name)


def test_a_backward_hook_on_vits_last_block_sees_every_token():
    model, shapes = tiny("vit"), []
    model.blocks[-1].mlp.register_full_backward_hook(lambda module, inputs, outputs: shapes.append(outputs[0].shape))
    with updating(model):
        model(images()).sum().backward()
    assert shapes == [(4, 5, 16)]


def test_the_shortcut_itself_calls_qkv():
    model, called = tiny("vit"), []
    with updating(model), nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        assert model.forward_features(images()).shape[1] == 1
    assert model.blocks[-1].attn.qkv in called


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_hook_on_the_stack_of_blocks_runs(family, checkpointing):
    model, stack_calls, block_calls = randomize(tiny(family)), [], []
    model.set_grad_checkpointing(checkpointing)
    stack = model.stages[0].blocks if family == "convnext" else model.blocks
    stack.register_forward_hook(lambda *_: stack_calls.append(1))
    stack[0].register_forward_pre_hook(lambda *_: block_calls.append(1))
    model(images()).sum().backward()
    assert (len(stack_calls), len(block_calls)) == (1, 2 if checkpointing else 1)


@pytest.mark.parametrize("settings", [{"padding_mode": "circular"}, {"dilation": (2, 2), "padding": (4, 4)}], ids=str)
def test_a_changed_depthwise_convolution_acts_in_training(settings):
    model = randomize(tiny("convnext", kernel_sizes=5)).eval()
    vars(model.stages[0].blocks[0].conv.dw).update(settings)
    with updating(model):
        output = model(images())
    assert_close(output, model(images()), atol=1e-4, rtol=1e-4)
