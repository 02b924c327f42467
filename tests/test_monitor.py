"""Each probe against a direct computation."""

import copy
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import FAMILIES, images, randomize, tiny
from torch.func import functional_call

import normzoo
from normzoo.stability.history import SpikeCounter
from normzoo.stability.sharpness import top_eigenvalue

SIZES = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
LABELS = torch.tensor([0, 1, 2, 3])


def assert_probes(metrics, block, expected):
    found = {probe: metrics[f"blocks/{probe}/{block}"] for probe in expected}
    assert found == pytest.approx({probe: float(value) for probe, value in expected.items()}, rel=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("stock", [False, True])
def test_activation_probes(stock):
    twin = randomize(timm.create_model("vit_tiny_patch16_224", init_values=0.5, **SIZES))
    model = twin if stock else tiny("vit", gate="layerscale")
    model.load_state_dict(twin.state_dict())
    metrics = normzoo.Monitor(model).measure(images())

    x, block = twin.blocks[0](twin._pos_embed(twin.patch_embed(images()))), twin.blocks[1]
    q, k, _ = block.attn.qkv(block.norm1(x)).view(4, 5, 3, 2, 8).unbind(2)
    logits = torch.einsum("bnhd,bmhd->bhnm", q, k) / math.sqrt(8)
    attended = block.ls1(block.attn(block.norm1(x)))
    out = block(x)
    cosines = F.cosine_similarity(out[:, :, None], out[:, None], dim=-1)
    expected = {
        "stream_rms": out.square().mean().sqrt(),
        "stream_max": out.abs().max(),
        "block_change": (out - x).norm() / x.norm(),
        "branch_ratio_attn": attended.norm() / x.norm(),
        "branch_ratio_mlp": (out - x - attended).norm() / (x + attended).norm(),
        "attn_max_logit": logits.max(),
        "attn_entropy": torch.distributions.Categorical(logits=logits).entropy().mean(),
        "token_similarity": cosines[:, ~torch.eye(5, dtype=torch.bool)].mean(),
        "gate": torch.cat([block.ls1.gamma, block.ls2.gamma]).abs().mean(),
        "norm_gain": torch.cat([block.norm1.weight, block.norm2.weight]).abs().mean(),
    }
    assert_probes(metrics, "01", expected)
    assert_probes(metrics, "other", {"norm_gain": twin.norm.weight.abs().mean()})
    assert metrics["monitor/stream_max"] == max(metrics["blocks/stream_max/00"], metrics["blocks/stream_max/01"])
    assert metrics["monitor/attn_entropy"] == min(metrics["blocks/attn_entropy/00"], metrics["blocks/attn_entropy/01"])


@torch.no_grad()
def test_talking_heads_logits_are_those_that_enter_the_softmax():
    model, seen = randomize(tiny("cait")), []
    metrics = normzoo.Monitor(model).measure(images())
    model.blocks[0].attn.proj_l.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(images())
    assert_probes(metrics, "00", {"attn_max_logit": seen[0].max()})
    assert "blocks/attn_entropy/03" in metrics  # class attention


@torch.no_grad()
def test_dyt_scalenorm_and_adaln_probes():
    model = randomize(tiny("dit", norm="dyt", qk_norm="scalenorm", placement="parallel"))
    block, t = model.blocks[0], torch.tensor([1, 20, 300, 900])
    block.attn_res.before.alpha.fill_(2.0)
    x, (_, condition) = model.embed(images(), t, LABELS, torch.zeros(4, dtype=torch.bool))
    expected = {
        "dyt_alpha": 2.0,
        "dyt_saturation": (torch.tanh(2 * x).abs() > 0.99).float().mean(),
        "scalenorm_g": (block.attn.q_norm.g + block.attn.k_norm.g) / 2,
        "adaln_gate": block.modulation.linear(F.silu(condition))[:, 32:].abs().mean(),
    }
    assert 0.05 < expected["dyt_saturation"] < 0.95
    assert_probes(normzoo.Monitor(model).measure(images(), t, LABELS), "00", expected)


def test_gradient_and_update_probes_in_a_users_loop():
    model = randomize(tiny("vit"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-6)
    monitor = normzoo.Monitor(model, optimizer)
    block, before = model.blocks[1], copy.deepcopy(model.blocks[1])
    F.cross_entropy(model(images()), LABELS).backward()
    gradient = torch.cat([p.grad.flatten() for p in block.parameters()])
    optimizer.step()
    optimizer.zero_grad()
    old, new = (torch.cat([p.detach().flatten() for p in b.parameters() if p.ndim > 1]) for b in (before, block))
    expected = {
        "grad_norm": gradient.norm(),
        "grad_rms_over_eps": gradient.square().mean().sqrt() / 1e-6,
        "update_ratio": (new - old).norm() / old.norm(),
    }
    assert_probes(monitor.step(images()), "01", expected)


def test_when_it_probes():
    def due(steps, **arguments):
        monitor = normzoo.Monitor(tiny("vit"), **arguments)
        return [step for step in range(1, steps + 1) if monitor.is_due(step)]

    assert due(300) == [1, 2, 4, 8, 16, 32, 64, 100, 200, 300]
    assert due(55, total_steps=55) == [1, 2, 4, *range(5, 56, 5)]
    assert {30, 60, 90, 120, 150} < set(due(200, warmup_steps=150))


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "size", "arguments", "blocks", "attends"),
    [
        ("resnet10t", 64, {}, 4, False),
        ("efficientnet_b0", 64, {}, 16, False),
        ("convnext_atto", 64, {}, 12, False),
        ("cait_xxs24_224", 8, SIZES, 4, True),
        (
            "swin_tiny_patch4_window7_224",
            56,
            {"img_size": 56, "embed_dim": 6, "depths": (2, 2), "num_heads": (1, 2)},
            4,
            True,
        ),
    ],
)
def test_stock_models(name, size, arguments, blocks, attends):
    model, x, seen = timm.create_model(name, **arguments), torch.randn(2, 3, size, size), []
    monitor = normzoo.Monitor(model)
    metrics = monitor.step(x)
    assert len(monitor.block_names) == blocks and all(map(math.isfinite, metrics.values()))
    assert ("monitor/attn_entropy" in metrics) == attends
    model.get_submodule(monitor.block_names[0]).register_forward_hook(
        lambda module, inputs, out: seen.append(out.clone())
    )
    model(x)
    tokens = F.normalize(seen[0].flatten(1, -2) if attends else seen[0].flatten(2).mT, dim=-1)
    cosines = (tokens @ tokens.mT)[:, ~torch.eye(tokens.shape[1], dtype=torch.bool)]
    assert metrics["blocks/token_similarity/00"] == pytest.approx(cosines.mean().item(), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_probing_leaves_the_model_and_the_random_state_alone(family):
    model = randomize(tiny(family, norm="batchnorm", embed_norm="actnorm", drop_path_rate=0.3))
    model.set_grad_checkpointing()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    monitor = normzoo.Monitor(model)
    assert monitor.measure(images())["monitor/stream_rms"] > 0
    assert monitor.sharpness(lambda: model(images()).square().mean())["monitor/sharpness"] > 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_sharpness_matches_the_exact_hessian():
    model = randomize(tiny("vit", embed_dim=4, depth=1, num_heads=1, patch_size=2, mlp_ratio=1.0).double())
    x, optimizer = images().double(), torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x), LABELS).backward()
        optimizer.step()
    measured = normzoo.Monitor(model, optimizer).sharpness(lambda: F.cross_entropy(model(x), LABELS))

    named = dict(model.named_parameters())

    def loss(flat):
        parts = flat.split([p.numel() for p in named.values()])
        values = {name: part.view_as(p) for (name, p), part in zip(named.items(), parts, strict=True)}
        return F.cross_entropy(functional_call(model, values, (x,)), LABELS)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        hessian = torch.autograd.functional.hessian(loss, torch.cat([p.detach().flatten() for p in named.values()]))
    second_moment = torch.cat([optimizer.state[p]["exp_avg_sq"].flatten() for p in named.values()]) / (1 - 0.999**3)
    preconditioned = hessian / (second_moment.sqrt() + 1e-3)[:, None]
    assert measured["monitor/sharpness"] == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=1e-3)
    assert measured["monitor/sharpness_adam"] == pytest.approx(
        torch.linalg.eigvals(preconditioned).real.max().item(), rel=1e-3
    )


def test_the_top_eigenvalue_is_not_the_largest_in_size():
    spectrum = torch.cat([torch.linspace(-50, 1, 99), torch.tensor([7.0])])
    assert top_eigenvalue(lambda vector: spectrum * vector, spectrum) == pytest.approx(7, rel=1e-3)


def test_spike_score():
    counter = SpikeCounter(window=20)
    for step in range(120):  # mean 0.5 and deviation 0.5, so a spike starts at 4
        counter.add({30: 3.9, 60: 4.1, 100: -3.5}.get(step, step % 2))
    assert counter.score == 2.0


@torch.no_grad()
def test_branch_ratios_are_of_the_weighted_stream():
    model, seen = randomize(tiny("vit", placement="deepnorm", depth=4)), []
    metrics = normzoo.Monitor(model).measure(images())
    model.blocks[0].attn.register_forward_hook(lambda module, inputs, output: seen.extend([inputs[0], output]))
    model(images())
    assert_probes(metrics, "00", {"branch_ratio_attn": seen[1].norm() / (8**0.25 * seen[0].norm())})


@torch.no_grad()
@pytest.mark.parametrize(("placement", "gate"), [("pre", 1.0), ("parallel", 1.0), ("pre", 1e-7)])
def test_branch_ratios_are_of_what_a_residual_scheme_writes(placement, gate, own_registries):
    @normzoo.register_residual("damped")
    class Damped(normzoo.Connection):
        def forward(self, streams, branch):
            return 2 * streams + branch(streams).mul_(0.01)

    model, seen = tiny("vit", residual="damped", placement=placement, gate="layerscale", gate_init=gate), []
    metrics = normzoo.Monitor(model).measure(images())
    model.blocks[1].attn_res.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    model.blocks[1].attn.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(images())
    expected = 0.01 * gate * seen[1].norm() / (2 * seen[0].norm())
    assert metrics["blocks/branch_ratio_attn/01"] / expected == pytest.approx(1, rel=1e-3)


class Attends(torch.nn.Module):
    def __init__(self, *arguments, key_heads=2, **options):
        super().__init__()
        self.arguments, self.options, self.key_heads = arguments, options, key_heads

    def forward(self, x):
        keys = x[:, : self.key_heads]
        return F.scaled_dot_product_attention(x, keys, keys, *self.arguments, **self.options)

    def probes(self, x):
        return normzoo.Monitor(self, blocks=[""]).measure(x)


NO_FIRST_ROW = torch.arange(6)[:, None] > torch.arange(6)


@pytest.mark.parametrize(
    "block",
    [
        Attends(is_causal=True),
        Attends(None, 0.0, True),
        Attends(NO_FIRST_ROW),
        Attends(attn_mask=torch.arange(6.0).log()[None], scale=2.0),
        Attends(key_heads=1, enable_gqa=True, is_causal=True),
    ],
)
def test_attention_probes_see_the_weights_that_the_kernel_uses(block):
    x = torch.randn(3, 2, 6, 4)
    keys = x[:, : block.key_heads]
    identity = torch.eye(6).expand(3, block.key_heads, 6, 6)
    weights = F.scaled_dot_product_attention(x, keys, identity, *block.arguments, **block.options)
    assert_probes(block.probes(x), "00", {"attn_entropy": torch.special.entr(weights).sum(-1)[weights.any(-1)].mean()})


def test_a_logit_whose_product_overflows_fp16_is_finite():
    with torch.autocast("cpu", torch.float16):
        metrics = Attends().probes(torch.full((1, 2, 3, 64), 38.0))
    assert metrics["monitor/attn_max_logit"] == 38**2 * 64 / 8


def test_sharpness_refuses_synchronised_batchnorm():
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(tiny("vit", norm="batchnorm"))
    with pytest.raises(ValueError, match="second derivative"):
        normzoo.Monitor(model).sharpness(lambda: model(images()).sum())


@torch.no_grad()
@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention_with_keyword_inputs(batch_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=batch_first)
    model = randomize(torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    rows = torch.randn(3, 20, 8)
    x, mask = rows if batch_first else rows.transpose(0, 1), torch.ones(20, 20, dtype=torch.bool).triu(1)
    metrics = normzoo.Monitor(model).step(src=x, mask=mask)
    _, weights = model.layers[0].self_attn(x, x, x, attn_mask=mask, average_attn_weights=False)
    tokens = F.normalize(model.layers[0](x, mask).transpose(0, 0 if batch_first else 1), dim=-1)
    cosines = (tokens @ tokens.mT)[:, ~torch.eye(20, dtype=torch.bool)]
    expected = {"attn_entropy": torch.special.entr(weights).sum(-1).mean(), "token_similarity": cosines.mean()}
    assert_probes(metrics, "00", expected)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "arguments", "branch"),
    [
        ("convnext_atto", {"depths": (1, 1, 1, 1)}, "conv"),
        ("swin_tiny_patch4_window7_224", {"img_size": 32, "embed_dim": 6, "depths": (2,), "num_heads": (1,)}, "mlp"),
    ],
)
def test_branch_ratios_of_stock_convnext_and_swin(name, arguments, branch):
    model, x, seen = randomize(timm.create_model(name, **arguments)), torch.randn(2, 3, 32, 32), []
    monitor = normzoo.Monitor(model)
    metrics, block = monitor.measure(x), model.get_submodule(monitor.block_names[0])
    block.register_forward_hook(lambda module, inputs, output: seen.extend([inputs[0], output]))
    if branch == "mlp":
        block.norm2.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    model(x)
    stream, output = seen[0].flatten(), seen[-1].flatten()
    assert_probes(metrics, "00", {f"branch_ratio_{branch}": (output - stream).norm() / stream.norm()})


def test_a_users_loop_gets_a_history_warnings_a_post_mortem_and_a_report():
    model = tiny("vit", norm="none")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor, losses = normzoo.Monitor(model, optimizer), []
    with pytest.warns(normzoo.StabilityWarning) as warned:
        for step in range(1, 30):
            optimizer.param_groups[0]["lr"] = 1e4 if step >= 20 else 0.1
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images()), LABELS)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            monitor.step(images(), loss=loss)
    history = monitor.history.set_index("step")
    assert list(history.index[:8]) == [1, 2, 4, 8, 10, 16, 20, 21] and history["train/loss"][16] == losses[15]
    post_mortem = monitor.post_mortem()
    assert {str(each.message) for each in warned} >= set(map(str, post_mortem.findings))
    assert (monitor.status, post_mortem.findings[0].step) == ("diverged", 21)
    assert "there is no norm" in post_mortem.risks[0]
    page = normzoo.report(monitor, out="loop.html")
    assert post_mortem.lines("diverged")[0] in page.path.read_text() and page.figures.keys() == {"curves", "heat_maps"}


@pytest.mark.parametrize(
    ("family", "options"),
    [*((family, {}) for family in FAMILIES), ("vit", {"norm": "dyt", "gate": "layerscale", "residual": "mhc"})],
)
def test_a_probe_waits_for_the_device_once(family, options, monkeypatch):
    model, reads = randomize(tiny(family, **options)), []
    inputs = (images(), torch.arange(4), LABELS) if family == "dit" else (images(),)
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = normzoo.Monitor(model, optimizer, every=1)
    model(*inputs).sum().backward()
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append("tolist") or tolist(tensor))

    def waits(action):
        with torch.profiler.profile() as profile:
            action()
        return sum(event.name in ("aten::_local_scalar_dense", "aten::nonzero") for event in profile.events())

    metrics, probed_update = {}, waits(optimizer.step)
    assert waits(lambda: metrics.update(monitor.measure(*inputs))) == 0 and reads == ["tolist"]
    assert metrics["monitor/update_ratio"] > 0 and metrics["monitor/grad_norm"] > 0
    monitor.close()
    assert probed_update == waits(optimizer.step)
