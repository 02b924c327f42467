import copy
import pickle

import pytest
import timm
import torch
from helpers import FAMILIES, TINY, images, randomize, tiny
from timm.layers import create_feature_extractor
from torch.testing import assert_close

import normzoo

BUSY = {"norm": "scalenorm", "placement": "normformer", "gate": "layerscale", "drop_path_rate": 0.1}
each_family = pytest.mark.parametrize("family", FAMILIES)


def test_models_are_listed_in_timm_and_its_own_keep_their_weights():
    assert sorted(normzoo.list_models()) == sorted(timm.list_models("*_nz"))
    assert "cait_s24_224.fb_dist_in1k" in timm.list_pretrained("cait_s24*")


@pytest.mark.parametrize("name", [name for name in normzoo.list_models() if "micro" in name or "mini" in name])
def test_small_sizes_run_at_their_declared_input(name):
    model = timm.create_model(name)
    cfg = model.pretrained_cfg
    assert model(torch.randn(2, *cfg["input_size"])).shape == ((2, 6, 32, 32) if "dit" in name else (2, 10))
    assert isinstance(model.get_submodule(cfg["first_conv"]), torch.nn.Conv2d)
    if name.startswith(("convnext", "dit")):
        assert model.forward_intermediates(torch.randn(1, 3, 32, 32))[1][-1].shape[2:] == cfg["pool_size"]
    assert "dit" in name or model.get_submodule(cfg["classifier"]) is model.get_classifier()


@each_family
def test_compiles_without_graph_breaks_and_exports(family):
    model, x = randomize(tiny(family, **BUSY)).eval(), images()
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("norm", ["actnorm", "batchnorm", "groupnorm"])
def test_stateful_norms_compile_in_training(norm):
    model = tiny("vit", norm=norm, depth=1)
    eager = copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for x in (images(), images() * 2):
        outputs = compiled(x), eager(x)
        assert_close(*outputs, atol=1e-4, rtol=1e-4)
        sum(outputs).sum().backward()
    assert_close(model.patch_embed.proj.weight.grad, eager.patch_embed.proj.weight.grad, atol=1e-3, rtol=1e-3)


@each_family
@pytest.mark.parametrize("options", [{}, BUSY, {"norm": "groupnorm"}, {"norm": "batchnorm"}])
def test_fx_feature_extraction(family, options):
    model, x = randomize(tiny(family, **options)).eval(), images()
    site, seen = model.feature_info[0]["module"], []
    extracted = create_feature_extractor(model, [site])(x)[site]
    model.get_submodule(site).register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(x)
    assert_close(extracted, seen[0])


@each_family
def test_features_only(family):
    model = tiny(family, features_only=True)
    maps = model(images())
    assert [m.shape[1] for m in maps] == model.feature_info.channels()
    assert [8 // m.shape[-1] for m in maps] == model.feature_info.reduction()
    sum(m.sum() for m in maps).backward()
    assert all(p.grad is not None for name, p in model.named_parameters() if "embedder" not in name)


@each_family
def test_gradient_checkpointing_changes_nothing(family):
    model, gradients = randomize(tiny(family, **BUSY)), []
    for enable in (False, True):
        model.set_grad_checkpointing(enable)
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(model(images()).square().sum(), list(model.parameters())))
    assert_close(*gradients)


@each_family
def test_device_dtype_new_head_and_pickling(family):
    empty = tiny(family, device="meta", norm="dyt")
    assert all(tensor.is_meta for tensor in [*empty.parameters(), *empty.buffers()])
    model = tiny(family, dtype=torch.float64).eval()
    model.reset_classifier(3)
    assert {p.dtype for p in model.parameters()} == {torch.float64}
    x = images().double()
    assert model.forward_head(model.forward_features(x), pre_logits=True).shape == (4, model.head_hidden_size)
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
    assert model.no_weight_decay() <= dict(model.named_parameters()).keys()


@each_family
@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm", "batchnorm"])
def test_runs_under_autocast_and_in_bf16(family, norm):
    model = randomize(tiny(family, norm=norm, placement="sandwich"), 0.05).eval()
    expected = model(images())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(images()).float(), expected, atol=0.05, rtol=0.05)
    assert_close(model.bfloat16()(images().bfloat16()).float(), expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "cait_xxs24_224"])
@pytest.mark.parametrize("how", [{"method": "hook"}, {"method": "hook", "hook_type": "forward_pre"}, {"method": "fx"}])
def test_attention_maps_are_those_of_the_unfused_twin(name, how):
    sizes = TINY["vit"][1]
    twin, ours = randomize(timm.create_model(name, **sizes)), timm.create_model(f"{name}_nz", **sizes)
    ours.load_state_dict(twin.state_dict())
    for module in twin.modules():
        module.fused_attn = False
    expected, maps = (timm.utils.AttentionExtract(model, **how)(images()) for model in (twin, ours))
    assert len(maps) == (2 if "vit" in name else 4)
    assert_close(maps, expected)


@each_family
@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_nothing_that_onnx_exports_wrongly(family):
    """`make test-clients` runs the exporter itself."""
    graph = torch.jit.trace(tiny(family).eval(), images(), check_trace=False).inlined_graph
    assert not graph.findAllNodes("aten::unflatten")
    assert all(node.inputsAt(2).toIValue() is not None for node in graph.findAllNodes("aten::full"))


def test_convnext_is_channels_last_throughout():
    _, maps = tiny("convnext").forward_intermediates(images())
    assert all(m.is_contiguous(memory_format=torch.channels_last) for m in maps)
