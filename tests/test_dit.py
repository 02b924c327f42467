import argparse

import pytest
import timm
import torch
from diffusers import DiTTransformer2DModel
from helpers import images, randomize, tiny
from torch.testing import assert_close

import normzoo

T, Y = torch.tensor([0, 10, 500, 999]), torch.tensor([0, 4, 2, 5])


def official_layout(peer):
    """diffusers' weights under the keys of facebookresearch/DiT."""
    first = peer.transformer_blocks[0].norm1.emb
    modules = {
        "x_embedder.proj": peer.pos_embed.proj,
        "t_embedder.mlp.0": first.timestep_embedder.linear_1,
        "t_embedder.mlp.2": first.timestep_embedder.linear_2,
        "y_embedder.embedding_table": first.class_embedder.embedding_table,
        "final_layer.adaLN_modulation.1": peer.proj_out_1,
        "final_layer.linear": peer.proj_out_2,
    }
    weights = {"pos_embed": peer.pos_embed.pos_embed}
    for i, block in enumerate(peer.transformer_blocks):
        attn = block.attn1
        modules |= {
            f"blocks.{i}.adaLN_modulation.1": block.norm1.linear,
            f"blocks.{i}.attn.proj": attn.to_out[0],
            f"blocks.{i}.mlp.fc1": block.ff.net[0].proj,
            f"blocks.{i}.mlp.fc2": block.ff.net[2],
        }
        for kind in ("weight", "bias"):
            weights[f"blocks.{i}.attn.qkv.{kind}"] = torch.cat(
                [getattr(m, kind) for m in (attn.to_q, attn.to_k, attn.to_v)]
            )
    return weights | {f"{name}.{key}": value for name, m in modules.items() for key, value in m.state_dict().items()}


@pytest.fixture
def peer():
    model = DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=3,
        out_channels=6,
        num_layers=2,
        sample_size=8,
        patch_size=4,
        num_embeds_ada_norm=5,
        norm_eps=1e-6,
    )
    # diffusers' two other differences: embedders for each block, and frequencies that divide by 127.
    embedders = model.transformer_blocks[0].norm1.emb
    embedders.time_proj.downscale_freq_shift = 0
    model.transformer_blocks[1].norm1.emb = embedders
    return randomize(model, 0.1).eval()


def test_matches_diffusers_in_outputs_and_gradients(peer):
    ours = tiny("dit").eval()
    assert_close(ours.pos_embed, peer.pos_embed.pos_embed)
    ours.load_state_dict(official_layout(peer))
    x = images().requires_grad_()
    mine, theirs = ours(x, T, Y), peer(x, T, Y).sample
    assert_close(mine, theirs, atol=1e-4, rtol=1e-4)
    assert_close(
        torch.autograd.grad(mine.square().mean(), (x, ours.t_embedder.mlp[0].weight)),
        torch.autograd.grad(
            theirs.square().mean(), (x, peer.transformer_blocks[0].norm1.emb.timestep_embedder.linear_1.weight)
        ),
        atol=1e-5,
        rtol=1e-4,
    )


def test_official_checkpoint_with_new_classes_and_size(peer):
    weights = official_layout(peer)
    torch.save(weights, "plain.pt")
    model = tiny("dit", pretrained=True, pretrained_cfg_overlay={"file": "plain.pt"}, num_classes=2, img_size=16)
    table = model.y_embedder.embedding_table.weight
    assert len(table) == 3
    assert torch.equal(table[-1], weights["y_embedder.embedding_table.weight"][-1])
    assert torch.equal(model.head.weight, weights["final_layer.linear.weight"])
    assert model(torch.randn(1, 3, 16, 16)).shape == (1, 6, 16, 16)


def pretrained(checkpoint, **arguments):
    torch.save(checkpoint, "saved.pt")
    return tiny("dit", pretrained=True, pretrained_cfg_overlay={"file": "saved.pt"}, **arguments).eval()


def test_a_training_checkpoint_gives_its_moving_average(peer):
    ema = official_layout(peer)
    live = {key: value + 1 for key, value in ema.items()}
    model = pretrained({"model": live, "ema": ema, "opt": {}, "args": argparse.Namespace(epochs=1)})
    assert_close(model(images(), T, Y), peer(images(), T, Y).sample, atol=1e-4, rtol=1e-4)


def test_the_prediction_is_kept_when_the_variance_channels_go_or_come(peer):
    prediction = peer(images(), T, Y).sample[:, :3]  # what SiT returns of its doubled channels
    without = pretrained(official_layout(peer), learn_sigma=False)
    assert_close(without(images(), T, Y), prediction, atol=1e-4, rtol=1e-4)
    expected = torch.cat([prediction, torch.zeros_like(prediction)], dim=1)
    assert_close(pretrained(without.state_dict())(images(), T, Y), expected, atol=1e-4, rtol=1e-4)


def test_a_head_for_other_patches_starts_afresh_though_its_size_fits():
    source = randomize(tiny("dit", patch_size=(2, 4)))
    assert not pretrained(source.state_dict(), learn_sigma=False).head.weight.any()


@pytest.mark.parametrize(
    ("name", "conditioning", "millions"),
    [
        ("dit_xl_2_nz", "adaln-zero", 675),
        ("dit_xl_2_nz", "adaln", 600),
        ("dit_xl_2_nz", "cross-attention", 598),
        ("dit_xl_2_nz", "in-context", 449),
        ("dit_s_2_nz", "adaln-zero", 33),
        ("dit_b_4_nz", "adaln-zero", 130),
        ("dit_l_8_nz", "adaln-zero", 458),
    ],
)
def test_published_parameter_counts(name, conditioning, millions):
    model = timm.create_model(name, conditioning=conditioning, device="meta")
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.75)


@pytest.mark.parametrize("conditioning", ["adaln-zero", "adaln", "cross-attention", "in-context"])
def test_time_and_class_matter_and_have_defaults(conditioning):
    model, x = tiny("dit", conditioning=conditioning).eval(), images()
    assert not model(x, T, Y).any()
    output = randomize(model)(x, T, Y)
    assert not torch.allclose(output, model(x, T.flip(0), Y))
    assert not torch.allclose(output, model(x, T, Y.flip(0)))
    assert_close(model(x), model(x, torch.zeros(4), torch.full((4,), 5)))


def test_label_dropout_in_training_only():
    embedder, y = tiny("dit", label_drop_rate=0.3).y_embedder, torch.zeros(2000, dtype=torch.long)

    def dropped(drop=None):
        return (embedder(y, y, drop) == embedder.embedding_table.weight[-1]).all(1).float().mean().item()

    assert dropped() == pytest.approx(0.3, abs=0.04)
    assert dropped(drop=torch.arange(2000) < 1000) == 0.5
    embedder.eval()
    assert dropped() == 0


def test_modulated_norms_keep_alpha_but_not_gain_or_bias():
    model = tiny("dit", norm="dyt", placement="sandwich")
    names = {
        row.site: {*dict(model.get_submodule(row.site).named_parameters())} for row in normzoo.describe(model).norms
    }
    assert names["blocks.0.attn_res.before"] == names["norm"] == {"alpha"}
    assert names["blocks.0.attn.after"] == {"alpha", "weight", "bias"}
