"""The monitor on transformers' own models, against the attention maps that they give."""

import pytest
import torch
import transformers

import normzoo

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}


def gpt2(attention):
    config = transformers.GPT2Config(
        vocab_size=50, bos_token_id=0, eos_token_id=0, attn_implementation=attention, **SIZES
    )
    return transformers.GPT2Model(config), {"input_ids": torch.randint(50, (3, 12))}


def vit(attention):
    config = transformers.ViTConfig(image_size=8, patch_size=2, attn_implementation=attention, **SIZES)
    return transformers.ViTModel(config), {"pixel_values": torch.randn(3, 3, 8, 8)}


@torch.no_grad()
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("build", [gpt2, vit])
def test_blocks_are_found_and_their_attention_is_read(build, attention):
    (model, inputs), (eager, _) = build(attention), build("eager")
    eager.load_state_dict(model.state_dict())
    monitor = normzoo.Monitor(model)
    metrics = monitor.step(**inputs)
    maps = eager.eval()(**inputs, output_attentions=True).attentions
    assert len(monitor.block_names) == 2
    expected = [torch.special.entr(weights).sum(-1).mean().item() for weights in maps]
    assert [metrics[f"blocks/attn_entropy/0{block}"] for block in range(2)] == pytest.approx(expected, rel=1e-4)
