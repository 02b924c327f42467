"""Downloads two models, loads them into their twins, and compares the features with those in transformers."""

from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from transformers import AutoImageProcessor, AutoModel

import normzoo  # noqa: F401

PARTS = {"attn.proj": "attention.output.dense"}
VIT = PARTS | {"norm1": "layernorm_before", "norm2": "layernorm_after"}
VIT |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
DINOV2 = PARTS | {name: name for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")}


def timm_keys(saved: dict[str, torch.Tensor], parts: dict[str, str]) -> dict[str, torch.Tensor]:
    saved = {key.removeprefix("vit."): value for key, value in saved.items()}
    weights = {"cls_token": saved["embeddings.cls_token"], "pos_embed": saved["embeddings.position_embeddings"]}
    for kind in ("weight", "bias"):
        weights[f"patch_embed.proj.{kind}"] = saved[f"embeddings.patch_embeddings.projection.{kind}"]
        weights[f"norm.{kind}"] = saved[f"layernorm.{kind}"]
        for index in range(12):
            block, layer = f"blocks.{index}", f"encoder.layer.{index}"
            qkv = [saved[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"{block}.attn.qkv.{kind}"] = torch.cat(qkv)
            weights |= {f"{block}.{ours}.{kind}": saved[f"{layer}.{theirs}.{kind}"] for ours, theirs in parts.items()}
            for branch in (1, 2) if parts is DINOV2 else ():
                weights[f"{block}.ls{branch}.gamma"] = saved[f"{layer}.layer_scale{branch}.lambda1"]
    return weights


@torch.no_grad()
def check(name: str, repository: str, parts: dict[str, str]) -> None:
    original, processor = AutoModel.from_pretrained(repository).eval(), AutoImageProcessor.from_pretrained(repository)
    overlay = {"state_dict": timm_keys(load_file(hf_hub_download(repository, "model.safetensors")), parts)}
    model: Any = timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, norm_eps=original.config.layer_norm_eps
    ).eval()
    # Each side normalises the same pixels by its own constants.
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1}
    for photo in load_sample_images().images:
        picture = Image.fromarray(photo).resize(config["input_size"][1:])
        pixels = processor(picture, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        ours = model.forward_features(timm.data.create_transform(**config)(picture)[None])
        torch.testing.assert_close(ours, original(pixels).last_hidden_state, atol=1e-3, rtol=0)
    print(f"{name} gives the features of {repository}, to 1e-3.")


if __name__ == "__main__":
    check("vit_base_patch16_224_nz", "google/vit-base-patch16-224", VIT)
    check("vit_small_patch14_dinov2_nz", "facebook/dinov2-small", DINOV2)
